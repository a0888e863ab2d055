"""The declarations of the calls that make, fill and read caches."""

import torch
from torch import Tensor, get_num_threads

from kvsieve._core.arguments import check_tensors, exceeds
from kvsieve._core.library import (
    FP4_KEY_BYTES,
    FP8_KEY_BYTES,
    LATENT_DIM,
    LIBRARY,
    MAX_ROWS,
    ROPE_DIM,
    V4_TOKEN_BYTES,
    V4_VALUE_BYTES,
    V32_TOKEN_BYTES,
)
from kvsieve._core.ops import declare
from kvsieve._core.registry import op

gather_keys = declare(
    "gather_keys",
    "Tensor cache, Tensor block_table, Tensor key_indptr, Tensor? table_rows, bool preshuffled, Tensor(a!) keys, "
    "Tensor(b!) scales",
)
store_keys = declare(
    "store_keys", "Tensor(a!) cache, Tensor keys, Tensor slots, bool power_of_two_scales, bool preshuffled=False"
)
store_mla_tokens = declare(
    "store_mla_tokens", "Tensor(a!) cache, Tensor ckv, Tensor? kpe, Tensor slots, bool power_of_two_scales"
)


def _new_tokens(cache: Tensor, slots: Tensor) -> Tensor:
    """The library names a bad shape."""
    count = slots.shape[0] if slots.ndim > 0 and not exceeds(slots.shape[0], MAX_ROWS) else 0
    is_v4 = cache.ndim > 0 and cache.shape[-1] == V4_TOKEN_BYTES
    return cache.new_empty(count, LATENT_DIM if is_v4 else LATENT_DIM + ROPE_DIM, dtype=torch.bfloat16)


gather_mla_tokens = declare(
    "gather_mla_tokens", "Tensor cache, Tensor slots, Tensor(a!) out", results={"out": _new_tokens}
)


def key_bytes_of(cache: Tensor) -> int:
    """The size of a key in a cache of any accepted shape. The library refuses the other shapes."""
    return FP4_KEY_BYTES if cache.ndim > 0 and cache.shape[-1] % FP4_KEY_BYTES == 0 else FP8_KEY_BYTES


def _empty_cache(num_pages: int, page_size: int, device: torch.device, fp4: bool = False) -> Tensor:
    key_bytes = FP4_KEY_BYTES if fp4 else FP8_KEY_BYTES
    return torch.empty((num_pages, page_size, 1, key_bytes), dtype=torch.uint8, device=device)


def _new_cache(num_pages: int, page_size: int, device: torch.device, fp4: bool = False) -> Tensor:
    LIBRARY.check_cache_size(num_pages, page_size)
    return _empty_cache(num_pages, page_size, device, fp4).zero_()


def _zeroed_mla_cache(num_pages: int, page_size: int, device: torch.device, v4: bool) -> Tensor:
    token_bytes, page_unit = (V4_TOKEN_BYTES, V4_VALUE_BYTES) if v4 else (V32_TOKEN_BYTES, 1)
    page_stride = (page_size * token_bytes + page_unit - 1) // page_unit * page_unit
    memory = torch.zeros(num_pages * page_stride, dtype=torch.uint8, device=device)
    return memory.as_strided(
        (num_pages, page_size, 1, token_bytes), (page_stride, token_bytes, token_bytes, 1)
    ).detach()


def _new_mla_cache(num_pages: int, page_size: int, device: torch.device, v4: bool) -> Tensor:
    LIBRARY.check_mla_cache_size(num_pages, page_size)
    return _zeroed_mla_cache(num_pages, page_size, device, v4)


_PAGES = "SymInt num_pages, SymInt page_size, Device device"
new_cache = op("new_cache", f"({_PAGES}, bool fp4=False) -> Tensor", _new_cache, _empty_cache)
new_mla_cache = op("new_mla_cache", f"({_PAGES}, bool v4) -> Tensor", _new_mla_cache, _zeroed_mla_cache)


def read_pages(cache: Tensor, page_ids: Tensor) -> None:
    """Reads the pages `page_ids`, int32 [n], and computes nothing: the benchmark's floor.

    It is no op, because a compiler would drop a call that has no effect.
    """
    check_tensors("read_pages", ("cache", "page_ids"), (cache, page_ids))
    LIBRARY.read_pages(cache, page_ids, get_num_threads())
