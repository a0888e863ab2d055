"""What the SGLang and vLLM plug-ins share: choosing and logging their parts, their workspace, and finding requests."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import TypedDict

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve._core.library import MAX_K

from ._versions import UnsupportedError

HEAD_DIMS = (128, 256)  # of index keys without scales, and of grouped-query attention
MAX_PAGE_SIZE = 256  # of index keys; it is a power of two
HOPPER = 9
_MAX_HEADS = 128
# FlashMLA pads a row to so many heads. From there on its prefill wastes nothing, and is about as fast as ours.
_FLASHMLA_HEADS = 64


def refuse(
    engine: str,
    features: Mapping[str, object],
    *,
    head_dim: int = 128,
    has_scales: bool = True,
    k: int = 1,
    is_cuda: bool = False,
) -> None:
    """Raises UnsupportedError, naming each of `features` whose value is true and each limit that the indexer passes."""
    head_dims = HEAD_DIMS[:1] if has_scales else HEAD_DIMS
    limits = {
        f"an indexer head dimension of {head_dim} (only {' or '.join(map(str, head_dims))})": head_dim not in head_dims,
        f"index_topk={k} (at most {MAX_K})": k > MAX_K,
        "a GPU, since this kvsieve was built without CUDA": is_cuda and not kvsieve.build_info()["cuda"],
    }
    if found := [name for name, is_present in {**features, **limits}.items() if is_present]:
        raise UnsupportedError(
            f"kvsieve's {engine} plug-in does not support {'; '.join(found)}. "
            f"Unset KVSIEVE_PLUGIN to use {engine}'s own kernels."
        )


def block_limits(*, heads: int, block_size: int, k: int, keep: tuple[int, int]) -> dict[str, object]:
    """Features for `refuse`, of an indexer that picks blocks."""
    return {
        f"{heads} indexer heads on a rank (at most 16)": heads > 16,
        f"blocks of {block_size} tokens (only a power of two from 32 to 65,536)": block_size < 32 or 65536 % block_size,
        "more initial and local blocks than a row picks": sum(keep) > k,
    }


def report(
    engine: str,
    model: nn.Module,
    is_served: Callable[[nn.Module], bool],
    inform: Callable[[str], object],
    warn: Callable[[str], object],
) -> bool:
    """Logs who picks the model's keys, and returns whether kvsieve serves any of its modules."""

    def holds_served(module: nn.Module) -> bool:
        return any(map(is_served, module.modules()))

    # The engines' indexers have no common base class. One that is named otherwise still gets the last warning.
    indexers = (module for module in model.modules() if re.search("Index(er|erK[Pp]ool|Pool)$", type(module).__name__))
    left = sorted({type(module).__name__ for module in indexers if not holds_served(module)})
    if serves_any := holds_served(model):
        inform("The sparse-attention indexer picks its keys with kvsieve.")
    if left:
        warn(f"kvsieve does not serve {', '.join(left)} in {type(model).__name__}: {engine}'s own kernels pick there.")
    elif not serves_any:
        warn(
            f"kvsieve finds no indexer that it serves in {type(model).__name__}, which runs on {engine}'s own kernels."
        )
    return serves_any


def report_parts(engine: str, parts: Mapping[str, str | None], inform: Callable[[str], object]) -> None:
    """Logs who runs each part of a sparse layer. `parts` has None for each that kvsieve takes, or else why it does not.

    `inform` is the engine's way to log a text only once.
    """
    names_by_reason: dict[str | None, list[str]] = {}
    for name, reason in parts.items():
        names_by_reason.setdefault(reason, []).append(name)
    if taken := names_by_reason.pop(None, None):
        inform(f"kvsieve runs {_listed(taken)}.")
    for reason, names in names_by_reason.items():
        inform(f"kvsieve leaves {_listed(names)} to {engine}: {reason}.")


def report_records(engine: str, reason: str | None, inform: Callable[[str], object]) -> bool:
    """Logs and returns whether DeepSeek-V4.1's caches have its own records. `reason` is why they do not."""
    if reason:
        inform(f"kvsieve reads {engine}'s records of 584 bytes: {reason}.")
    else:
        inform("With kvsieve, the caches have DeepSeek-V4.1's own records.")
    return not reason


def first_reason(start: str, features: Mapping[str, object]) -> str | None:
    """A sentence that ends with the first of `features` whose value is true, if there is one."""
    return next((f"{start} {name}" for name, is_present in features.items() if is_present), None)


def _listed(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


@functools.cache
def card_generation(device: torch.device) -> int | None:
    """The major number of a GPU's compute capability."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None


def lacks_sparse_mla(device: torch.device, has_flashmla: bool) -> bool:
    """Whether an engine's default kernels for it cannot run. After Hopper, it has others than FlashMLA's."""
    generation = card_generation(device)
    return generation is not None and (generation < HOPPER or (generation == HOPPER and not has_flashmla))


def why_leave_attention(
    device: torch.device, *, heads: int, is_prefill: bool, has_no_other: bool = False
) -> str | None:
    """Why the engine's sparse attention is the better one, for so many heads on a rank. None if kvsieve's is."""
    if kvsieve.backend(device) == "portable" and not has_no_other:
        return "kvsieve's attention is tuned for compute capability 9 (Hopper) only, and not for this card"
    if heads > _MAX_HEADS:
        return f"kvsieve's attention takes at most {_MAX_HEADS} heads on a rank"
    if is_prefill and heads >= _FLASHMLA_HEADS and not has_no_other:
        return f"with {_FLASHMLA_HEADS} or more heads on a rank, FlashMLA's prefill is as fast"
    return None


def shared_workspace(device: torch.device) -> Tensor:
    """For calls that never run side by side.

    Ask for it first when the weights have loaded. The engine then counts it as it sizes its caches. Any earlier, it
    would lie among the weights, whose memory an engine may release and later take back with other contents.
    """
    return _workspace(torch.empty(0, device=device).device if device.index is None else device)


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("kvsieve's workspace must exist before a CUDA graph is captured")
    return kvsieve.new_workspace(device)


class Requests(TypedDict, total=False):
    """Keywords of `index_topk`. With none of them each row is a request, and reads its keys for itself."""

    q_indptr: Tensor
    table_rows: Tensor


# Nothing here is kept for the next layer: a graph's warm-up runs share their metadata with its capture, which would
# then record no kernel for it.


def even_requests(table: Tensor, rows_each: int) -> Requests:
    """For a table with a line a row, in which every request repeats its line `rows_each` times.

    A graph freezes this split, so the engine must promise it for every replay. That one step is even says nothing.
    """
    if rows_each <= 1:
        return {}
    q_indptr = torch.arange(0, table.shape[0] + 1, rows_each, dtype=torch.int32, device=table.device)
    return {"q_indptr": q_indptr, "table_rows": q_indptr[:-1]}


def uneven_requests(table: Tensor) -> Requests:
    """For a table with a line a row: each run of equal lines is a request. The host never learns their number."""
    num_rows = table.shape[0]
    if num_rows <= 1:
        return {}
    request_of_row = torch.nn.functional.pad((table[1:] != table[:-1]).any(1).cumsum(0), (1, 0))
    q_indptr = torch.searchsorted(request_of_row, torch.arange(num_rows + 1, device=table.device))
    return {"q_indptr": q_indptr, "table_rows": q_indptr[:-1].clamp(max=num_rows - 1)}


def causal_lengths(q_indptr: Tensor, seq_lens: Tensor, num_rows: int) -> Tensor:
    """How many keys each row sees, if it is one of its request's last tokens. Rows of no request get any number."""
    rows = torch.arange(1, num_rows + 1, device=seq_lens.device)
    return (seq_lens - q_indptr[1:])[torch.bucketize(rows, q_indptr[1:-1])] + rows


class Candidates(TypedDict, total=False):
    """Keywords of `index_topk`."""

    candidates: Tensor
    out_candidates: Tensor
    candidate_size: int


def candidate_keywords(blocks: Tensor | None, size: int, is_source: bool) -> Candidates:
    """One of DeepSeek-V4.1's layers chooses `blocks`, and later ones pick among them. Earlier ones have none."""
    if blocks is None:
        return {}
    if is_source:
        return {"out_candidates": blocks, "candidate_size": size}
    return {"candidates": blocks, "candidate_size": size}


def query_rows(q: Tensor | tuple[Tensor, Tensor], rows: slice | Tensor) -> Tensor | tuple[Tensor, Tensor]:
    """Some rows of FP8 queries, or of the values and scales of FP4 ones."""
    return (q[0][rows], q[1][rows]) if isinstance(q, tuple) else q[rows]
