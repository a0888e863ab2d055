"""The calls that make the indexer's cache and attention's packed caches, fill them and read them."""

from collections.abc import Collection

import torch
from torch import Tensor

from kvsieve._core.arguments import DeviceLike, as_device, as_int, as_pair, check_tensors, exceeds, is_preshuffled
from kvsieve._core.declare import bind, declare
from kvsieve._core.library import FP4_KEY_BYTES, KEY_BYTES, LATENT_DIM, LIBRARY, MAX_ROWS, TOKEN_FORMATS
from kvsieve._core.registry import op

_SCALE_BYTES = 4
_MAX_KEYS = 2**31 - 1
_PAGES = "SymInt num_pages, SymInt page_size, Device device"


def _check_format(call: str, format: str, names: Collection[str]) -> str:
    if format not in tuple(names):
        raise ValueError(f"{call}: format is {format!r}, expected {' or '.join(map(repr, names))}")
    return format


def key_bytes_of(cache: Tensor) -> int:
    """The size of a key in a cache of any accepted shape. The library refuses the other shapes."""
    for key_bytes in KEY_BYTES.values():
        if cache.ndim > 0 and cache.shape[-1] % key_bytes == 0:
            return key_bytes
    return KEY_BYTES["fp8"]


def _empty_cache(num_pages: int, page_size: int, device: torch.device, format: str = "fp8") -> Tensor:
    return torch.empty((num_pages, page_size, 1, KEY_BYTES[format]), dtype=torch.uint8, device=device)


def _new_cache(num_pages: int, page_size: int, device: torch.device, format: str = "fp8") -> Tensor:
    LIBRARY.check_cache_size(num_pages, page_size)
    return _empty_cache(num_pages, page_size, device, format).zero_()


_new_cache_op = op("new_cache", f'({_PAGES}, str format="fp8") -> Tensor', _new_cache, _empty_cache)


def new_cache(num_pages: int, page_size: int = 64, *, format: str = "fp8", device: DeviceLike = None) -> Tensor:
    """Returns a zeroed key cache, uint8 [num_pages, page_size, 1, 132 or 68].

    A key's bytes are not adjacent: a page holds all of its keys' values, and then their scales.

    Args:
        page_size: a power of two from 1 to 256.
        format: "fp8", where a key is 128 E4M3 values and a float32 scale, or "fp4", where it is 128 E2M1 values and a
            UE8M0 scale for each 32 of them.
    """
    cache: Tensor = _new_cache_op(
        as_int("new_cache", "num_pages", num_pages),
        as_int("new_cache", "page_size", page_size),
        as_device("new_cache", device),
        _check_format("new_cache", format, KEY_BYTES),
    )
    return cache


@declare({"preshuffled": is_preshuffled})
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


def _empty_flat_keys(cache: Tensor, num_keys: int) -> tuple[Tensor, Tensor]:
    check_tensors("gather_keys", ("cache",), (cache,))
    if not 0 <= num_keys <= _MAX_KEYS:
        raise ValueError(f"gather_keys: num_keys is {num_keys}, expected 0 to {_MAX_KEYS}")
    key_bytes = key_bytes_of(cache)
    values, scales = (torch.int8, torch.int32) if key_bytes == FP4_KEY_BYTES else (torch.float8_e4m3fn, torch.float32)
    return cache.new_empty(num_keys, key_bytes - _SCALE_BYTES, dtype=values), cache.new_empty(num_keys, dtype=scales)


def _flat_keys(
    call: str, cache: Tensor, num_keys: int | None, out: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    if (num_keys is None) == (out is None):
        raise TypeError(f"{call}: got both or neither of num_keys and out, expected one of them")
    if out is None:
        return _empty_flat_keys(cache, as_int(call, "num_keys", num_keys))
    if not isinstance(out, tuple):
        raise TypeError(f"{call}: out has type {type(out).__name__}, expected the pair (values, scales)")
    return as_pair(call, "out", out)


@declare(
    {"preshuffled": is_preshuffled, "out": _flat_keys, ("keys", "scales"): lambda out: out}, returns=lambda out: out
)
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


def _zeroed_mla_cache(num_pages: int, page_size: int, device: torch.device, format: str) -> Tensor:
    token_bytes, page_unit, _ = TOKEN_FORMATS[format]
    page_stride = (page_size * token_bytes + page_unit - 1) // page_unit * page_unit
    memory = torch.zeros(num_pages * page_stride, dtype=torch.uint8, device=device)
    return memory.as_strided(
        (num_pages, page_size, 1, token_bytes), (page_stride, token_bytes, token_bytes, 1)
    ).detach()


def _new_mla_cache(num_pages: int, page_size: int, device: torch.device, format: str) -> Tensor:
    LIBRARY.check_mla_cache_size(num_pages, page_size)
    return _zeroed_mla_cache(num_pages, page_size, device, format)


_new_mla_cache_op = op("new_mla_cache", f"({_PAGES}, str format) -> Tensor", _new_mla_cache, _zeroed_mla_cache)


def new_mla_cache(num_pages: int, page_size: int = 64, *, format: str = "v32", device: DeviceLike = None) -> Tensor:
    """Returns a zeroed cache for attention, uint8 [num_pages, page_size, 1, a token's bytes].

    Args:
        page_size: any size.
        format: "v32" for DeepSeek-V3.2's tokens of 656 bytes, or "v4" for DeepSeek-V4's of 584. V4.1's are "v41" (528)
            and "v41_fp4" (288), or with each token's scales right after its values, "v41_new" and "v41_fp4_new". In
            the other formats since V4, a page holds all of its values and then their scales, and its stride is padded.
    """
    call = "new_mla_cache"
    cache: Tensor = _new_mla_cache_op(
        as_int(call, "num_pages", num_pages),
        as_int(call, "page_size", page_size),
        as_device(call, device),
        _check_format(call, format, TOKEN_FORMATS),
    )
    return cache


@declare()
def store_mla_tokens(
    cache: Tensor,
    ckv: Tensor,
    kpe: Tensor | None,
    slots: Tensor,
    *,
    power_of_two_scales: bool = False,
    format: str | None = None,
) -> None:
    """Quantises tokens into a packed cache, to the same bytes on every device.

        for each group:  scale = max(amax, 1e-4) / 448;  value = ckv / scale, to the nearest even E4M3

    V3.2 has groups of 128 values, and keeps kpe in bfloat16. V4 has groups of 64, always rounds their scales up to a
    power of two, and keeps the last 64 values of ckv in bfloat16. V4.1 has such scales for groups of 32, or in FP4
    the E4M3 nearest to amax / 6 for groups of 16.

    Args:
        cache: uint8, int8 or float8_e4m3fn, as `new_mla_cache` makes it.
        ckv: float32, float16 or bfloat16 [N, 512] or [N, 1, 512].
        kpe: the same with 64 values for V3.2, and otherwise None.
        slots: int32 or int64 [N], each page * page_size + offset, none twice. A slot of -1 is skipped.
        power_of_two_scales: rounds V3.2's scales up to a power of two.
        format: as in `new_mla_cache`. V4.1's caches need it, since their shape does not tell it.
    """


def _new_tokens(cache: Tensor, slots: Tensor) -> Tensor:
    """The library names a bad shape."""
    count = slots.shape[0] if slots.ndim > 0 and not exceeds(slots.shape[0], MAX_ROWS) else 0
    width = LATENT_DIM
    for format in TOKEN_FORMATS.values():
        if cache.ndim > 0 and cache.shape[-1] == format.num_bytes:
            width = format.num_values
    return cache.new_empty(count, width, dtype=torch.bfloat16)


@declare(results={"out": _new_tokens})
def gather_mla_tokens(cache: Tensor, slots: Tensor, *, format: str | None = None, out: Tensor | None = None) -> Tensor:
    """Returns the tokens of a packed cache, unpacked to bfloat16 [N, 512], or for V3.2 [N, 576].

    Args:
        slots: int32 or int64 [N], each page * page_size + offset. A slot of -1 gives zeros.
        format: as in `store_mla_tokens`.
        out: receives the result.
    """


_read_pages = bind("read_pages")


def read_pages(cache: Tensor, page_ids: Tensor) -> None:
    """Reads the pages `page_ids`, int32 [n], and computes nothing: the benchmark's floor.

    It is no op, because a compiler would drop a call that has no effect.
    """
    check_tensors("read_pages", ("cache", "page_ids"), (cache, page_ids))
    _read_pages(cache=cache, page_ids=page_ids)
