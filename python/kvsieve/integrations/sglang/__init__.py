"""Makes SGLang's sparse-attention indexers pick their keys with `index_topk`."""

import functools
import pkgutil

from kvsieve.integrations._versions import require_host

_DSA = "sglang.srt.layers.attention.dsa.dsa_indexer"


@functools.cache
def enable() -> None:
    """Registers the hooks, which SGLang's plug-in loader then applies. It calls this in each of its processes."""
    require_host("sglang")
    from sglang.srt.plugins.hook_registry import HookRegistry

    from . import _dsa, _refusals, _v4
    from ._hooks import after, instead

    hooks = {
        "sglang.srt.model_loader.loader._initialize_model": after(_refusals.report_model),
        f"{_DSA}.Indexer.__init__": after(_refusals.check_dsa),
        f"{_DSA}.Indexer._get_topk_paged": instead(_dsa.pick_for_decode),
        f"{_DSA}.Indexer._get_topk_ragged": instead(_dsa.pick_for_prefill),
        **_v4.HOOKS,
    }
    # The registry only logs a target that it cannot find, and applies the others.
    for target in hooks:
        pkgutil.resolve_name(target)
    for target, (hook, kind) in hooks.items():
        HookRegistry.register(target, hook, kind)
