"""FlashMLA's packed caches, by its names for them."""

from torch import Tensor

# A token's bytes. A cache of 528 may be either of two formats, and V4.1's has had two arrangements.
_WIDTHS = {"V32": 656, "V4": 584, "V32_NO_ROPE": 528, "V41": 528, "V41_FP4": 288, "NVFP4": 352}
_SUPPORTED = ("V32", "V4")


def check_kv_format(call: str, kv_format: str, k_cache: Tensor) -> None:
    if kv_format not in _SUPPORTED:
        raise ValueError(f"{call}: kv_format is {kv_format!r}, expected 'V32' or 'V4': no other is supported")
    if k_cache.element_size() != 1 or k_cache.shape[-1:] != (_WIDTHS[kv_format],):
        raise ValueError(
            f"{call}: k_cache is {k_cache.dtype} {list(k_cache.shape)}, "
            f"expected {_WIDTHS[kv_format]} bytes a token to match kv_format {kv_format!r}"
        )


def refuse_other_formats(call: str, name: str, cache: Tensor) -> None:
    """Names what a packed cache may be, if it is none of ours. The library checks the rest of its shape."""
    width = cache.shape[-1] if cache.ndim else 0
    if width != _WIDTHS["V32"] and width != _WIDTHS["V4"]:
        formats = " or ".join(format for format in _WIDTHS if _WIDTHS[format] == width) or "no known format"
        raise ValueError(f"{call}: {name} has {width} bytes a token ({formats}), expected 656 (V32) or 584 (V4)")
