"""The public calls that make one of attention's packed FP8 caches, fill it and read it."""

from torch import Tensor

from kvsieve._calls import cache_ops as _cache_ops
from kvsieve._core.arguments import DeviceLike, as_device, as_int


def new_mla_cache(num_pages: int, page_size: int = 64, *, format: str = "v32", device: DeviceLike = None) -> Tensor:
    """Returns a zeroed cache for attention, uint8 [num_pages, page_size, 1, 656 or 584].

    Args:
        page_size: any size.
        format: "v32" for DeepSeek-V3.2's tokens of 512 + 64 values, or "v4" for DeepSeek-V4's of 512. A V4 page holds
            all of its tokens' values and then their scales, and its stride is padded to a multiple of 576 bytes.
    """
    call = "new_mla_cache"
    if format not in ("v32", "v4"):
        raise ValueError(f"{call}: format is {format!r}, expected 'v32' or 'v4'")
    cache: Tensor = _cache_ops.new_mla_cache(
        as_int(call, "num_pages", num_pages),
        as_int(call, "page_size", page_size),
        as_device(call, device),
        format == "v4",
    )
    return cache


def store_mla_tokens(
    cache: Tensor, ckv: Tensor, kpe: Tensor | None, slots: Tensor, *, power_of_two_scales: bool = False
) -> None:
    """Quantises tokens into a packed cache, to the same bytes on every device.

        for each group:  scale = max(amax, 1e-4) / 448;  value = ckv / scale, to the nearest even E4M3

    V3.2 has groups of 128 values, and keeps kpe in bfloat16. V4 has groups of 64, always rounds their scales up to a
    power of two, and keeps the last 64 values of ckv in bfloat16.

    Args:
        cache: uint8, int8 or float8_e4m3fn, as `new_mla_cache` makes it. Its shape tells the format.
        ckv: float32, float16 or bfloat16 [N, 512] or [N, 1, 512].
        kpe: the same with 64 values for V3.2, and None for V4.
        slots: int32 or int64 [N], each page * page_size + offset, none twice. A slot of -1 is skipped.
        power_of_two_scales: rounds V3.2's scales up to a power of two.
    """
    _cache_ops.store_mla_tokens(cache, ckv, kpe, slots, power_of_two_scales)


def gather_mla_tokens(cache: Tensor, slots: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns the tokens of a packed cache, unpacked to bfloat16 [N, 576], or for V4 [N, 512].

    Args:
        slots: int32 or int64 [N], each page * page_size + offset. A slot of -1 gives zeros.
        out: receives the result.
    """
    tokens: Tensor = _cache_ops.gather_mla_tokens(cache, slots, out)
    return tokens
