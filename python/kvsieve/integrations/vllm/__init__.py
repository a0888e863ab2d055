"""Makes vLLM's sparse-attention indexer pick its keys with `index_topk`."""

import functools

from kvsieve.integrations._versions import require_version


@functools.cache
def enable() -> None:
    """Changes this process, before it builds a model. vLLM's plug-in loader calls this in each of its processes."""
    require_version("vllm", "0.35", "0.36")
    from . import _install

    _install.install()
