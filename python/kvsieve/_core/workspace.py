"""The scratch memory that callers keep between calls."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kvsieve._core.arguments import DeviceLike, as_device, device_index
from kvsieve._core.library import LIBRARY, MAX_K
from kvsieve._core.registry import op

# Of a device's index; for the indexer also of k, and of whether each row is a request.
indexer_bytes: Callable[[int, int, bool], int] = functools.cache(lambda *key: LIBRARY.workspace_bytes(*key))
attention_bytes: Callable[[int], int] = functools.cache(lambda device: LIBRARY.attention_workspace_bytes(device))


def _empty_workspace(device: torch.device) -> Tensor:
    index = device_index(device)
    size = max(indexer_bytes(index, MAX_K, False), attention_bytes(index))
    return torch.empty(size, dtype=torch.uint8, device=device)


_new_workspace = op(
    "new_workspace", "(Device device) -> Tensor", lambda device: _empty_workspace(device).zero_(), _empty_workspace
)


def new_workspace(device: DeviceLike = None) -> Tensor:
    """Returns zeroed scratch memory, uint8, large enough for any call on `device`. On the CPU it is empty.

    Passing it as `workspace=` saves an allocation and a small kernel. Use it for one call at a time: every call leaves
    it ready for the next.
    """
    resolved = as_device("new_workspace", device)
    if torch.compiler.is_dynamo_compiling():
        traced: Tensor = _new_workspace(resolved)
        return traced
    with torch.inference_mode(False):  # the mark needs a version
        workspace: Tensor = _new_workspace(resolved)
    if workspace.is_cuda and not torch.cuda.is_current_stream_capturing():  # a graph zeroes it only when it replays
        # Marks it as zeroed. A write to it, or to a view of it, changes its version and so ends the mark.
        workspace.__dict__["_clean_version"] = workspace._version
    return workspace
