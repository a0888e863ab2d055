"""The public calls that make a key cache, fill it and copy keys out of it."""

import torch
from torch import Tensor

from kvsieve._calls import cache_ops as _cache_ops
from kvsieve._core.arguments import DeviceLike, as_device, as_int, as_pair, check_tensors, is_preshuffled
from kvsieve._core.library import FP4_KEY_BYTES

_SCALE_BYTES = 4
_MAX_KEYS = 2**31 - 1


def new_cache(num_pages: int, page_size: int = 64, *, format: str = "fp8", device: DeviceLike = None) -> Tensor:
    """Returns a zeroed key cache, uint8 [num_pages, page_size, 1, 132 or 68].

    A key's bytes are not adjacent: a page holds all of its keys' values, and then their scales.

    Args:
        page_size: a power of two from 1 to 256.
        format: "fp8", where a key is 128 E4M3 values and a float32 scale, or "fp4", where it is 128 E2M1 values and a
            UE8M0 scale for each 32 of them.
    """
    if format not in ("fp8", "fp4"):
        raise ValueError(f"new_cache: format is {format!r}, expected 'fp8' or 'fp4'")
    cache: Tensor = _cache_ops.new_cache(
        as_int("new_cache", "num_pages", num_pages),
        as_int("new_cache", "page_size", page_size),
        as_device("new_cache", device),
        format == "fp4",
    )
    return cache


def store_keys(
    cache: Tensor, keys: Tensor, slots: Tensor, *, power_of_two_scales: bool = False, layout: str = "plain"
) -> None:
    """Quantises keys into the cache, to the same bytes on every device.

        FP8:                    scale = max(amax, 1e-4) / 448;  value = key / scale, to the nearest even E4M3
        FP4, for each 32 values: scale = max(amax, 1e-4) / 6, up to a power of two;  value, to the nearest even E2M1

    Args:
        cache: bytes [pages, page_size, 1, 132 or 68], as `new_cache` makes it. Its shape tells the format.
        keys: float32, float16 or bfloat16 [N, 128].
        slots: int32 or int64 [N], each page * page_size + offset, none twice. A slot of -1 is skipped.
        power_of_two_scales: rounds each FP8 scale up to a power of two.
        layout: "plain", or "preshuffled" for AITER's pages.
    """
    _cache_ops.store_keys(cache, keys, slots, power_of_two_scales, is_preshuffled("store_keys", layout))


def gather_keys(
    cache: Tensor,
    block_table: Tensor,
    key_indptr: Tensor,
    num_keys: int | None = None,
    *,
    table_rows: Tensor | None = None,
    layout: str = "plain",
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Copies each request's first keys out of the cache, end to end, as `index_topk_flat` takes them.

    A flat key that belongs to no request, or that its request does not see, gets zeros and a NaN scale.

    Args:
        cache, block_table, table_rows, layout: as in `index_topk`.
        key_indptr: int32 or int64 [B + 1]; request b's keys go to key_indptr[b] .. key_indptr[b + 1].
        num_keys: N, the length of the results. The host does not read key_indptr, so give either this or `out`.
        out: the pair (keys, scales), to receive the result. For an FP8 cache its keys may be float8_e4m3fnuz.

    Returns:
        (float8_e4m3fn [N, 128], float32 [N]), or from an FP4 cache (int8 [N, 64], int32 [N]).
    """
    preshuffled = is_preshuffled("gather_keys", layout)
    if (num_keys is None) == (out is None):
        raise TypeError("gather_keys: got both or neither of num_keys and out, expected one of them")
    if out is None:
        out = _empty_flat_keys(cache, as_int("gather_keys", "num_keys", num_keys))
    elif not isinstance(out, tuple):
        raise TypeError(f"gather_keys: out has type {type(out).__name__}, expected the pair (values, scales)")
    _cache_ops.gather_keys(cache, block_table, key_indptr, table_rows, preshuffled, *as_pair("gather_keys", "out", out))
    return out


def _empty_flat_keys(cache: Tensor, num_keys: int) -> tuple[Tensor, Tensor]:
    check_tensors("gather_keys", ("cache",), (cache,))
    if not 0 <= num_keys <= _MAX_KEYS:
        raise ValueError(f"gather_keys: num_keys is {num_keys}, expected 0 to {_MAX_KEYS}")
    key_bytes = _cache_ops.key_bytes_of(cache)
    values, scales = (torch.int8, torch.int32) if key_bytes == FP4_KEY_BYTES else (torch.float8_e4m3fn, torch.float32)
    return cache.new_empty(num_keys, key_bytes - _SCALE_BYTES, dtype=values), cache.new_empty(num_keys, dtype=scales)
