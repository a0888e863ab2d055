"""FlashMLA's packed caches, by its names for them."""

from torch import Tensor

# A token's bytes. Unless it is told otherwise, FlashMLA takes a cache of 528 for V4.1's.
_WIDTHS = {"V32": 656, "V4": 584, "V41": 528, "V41_FP4": 288}
_NAMES = {width: name for name, width in _WIDTHS.items()}


def check_kv_format(call: str, kv_format: str, k_cache: Tensor, use_legacy: bool) -> None:
    if kv_format not in _WIDTHS:
        raise ValueError(f"{call}: kv_format is {kv_format!r}, expected {' or '.join(map(repr, _WIDTHS))}")
    if k_cache.element_size() != 1 or k_cache.shape[-1:] != (_WIDTHS[kv_format],):
        raise ValueError(
            f"{call}: k_cache is {k_cache.dtype} {list(k_cache.shape)}, "
            f"expected {_WIDTHS[kv_format]} bytes a token to match kv_format {kv_format!r}"
        )
    if kv_format.startswith("V41") and not use_legacy:
        raise ValueError(
            f"{call}: kv_format is {kv_format!r}, expected None without use_legacy, whose formats it names"
        )


def format_of(call: str, name: str, cache: Tensor | None, use_legacy: bool) -> str | None:
    """kvsieve's name for a cache of DeepSeek-V4.1. The legacy kernels read a page's scales after all of its values."""
    if cache is None or cache.element_size() != 1:
        return None
    width = cache.shape[-1] if cache.ndim else 0
    if width not in _NAMES:
        expected = " or ".join(f"{size} ({format})" for size, format in _NAMES.items())
        raise ValueError(f"{call}: {name} has {width} bytes a token, expected {expected}")
    return _NAMES[width].lower() + ("" if use_legacy else "_new") if _NAMES[width].startswith("V41") else None
