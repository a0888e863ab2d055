"""The public calls that make and fill a key cache."""

import torch
from torch import Tensor

from kvsieve import _ops
from kvsieve._arguments import DeviceLike, as_device, as_int, check_tensors, is_plain_eager

_STORE_NAMES = ("cache", "keys", "slots")


def new_cache(num_pages: int, page_size: int = 64, *, format: str = "fp8", device: DeviceLike = None) -> Tensor:
    """Returns a zeroed key cache, uint8 [num_pages, page_size, 1, 132].

    A key's bytes are not adjacent: a page holds its keys' 128 E4M3 values each, and then their float32 scales.

    Args:
        page_size: a power of two from 1 to 256.
        format: "fp8".
    """
    if format != "fp8":
        raise ValueError(f"new_cache: format is {format!r}, expected 'fp8'")
    cache: Tensor = torch.ops.kvsieve.new_cache.default(
        as_int("new_cache", "num_pages", num_pages),
        as_int("new_cache", "page_size", page_size),
        as_device("new_cache", device),
    )
    return cache


def store_keys(cache: Tensor, keys: Tensor, slots: Tensor, *, power_of_two_scales: bool = False) -> None:
    """Quantises keys into the cache, to the same bytes on every device.

        scale = max(amax(key), 1e-4) / 448;  value = key / scale, rounded to the nearest even E4M3

    Args:
        cache: uint8 or int8 [pages, page_size, 1, 132], as `new_cache` makes it.
        keys: float32, float16 or bfloat16 [N, 128].
        slots: int32 or int64 [N], each page * page_size + offset, none twice. A slot of -1 is skipped.
        power_of_two_scales: rounds each scale up to a power of two.
    """
    tensors = (cache, keys, slots)
    if is_plain_eager(tensors):
        run = _ops.store_keys
    else:
        check_tensors("store_keys", _STORE_NAMES, tensors)
        run = torch.ops.kvsieve.store_keys.default
    try:
        run(cache, keys, slots, bool(power_of_two_scales))
    except Exception:
        check_tensors("store_keys", _STORE_NAMES, tensors)
        raise
