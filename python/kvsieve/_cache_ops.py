"""The compiled calls that make, fill and read caches, as plain functions and as ops."""

import torch
from torch import Tensor, get_num_threads

from kvsieve._arguments import check_tensors
from kvsieve._library import (
    FP4_KEY_BYTES,
    FP8_KEY_BYTES,
    LIBRARY,
    V4_TOKEN_BYTES,
    V4_VALUE_BYTES,
    V32_TOKEN_BYTES,
)
from kvsieve._ops import op

_gather_keys = LIBRARY.gather_keys
_store_keys = LIBRARY.store_keys
_store_mla_tokens = LIBRARY.store_mla_tokens


@op(
    "(Tensor cache, Tensor block_table, Tensor key_indptr, Tensor? table_rows, bool preshuffled, Tensor(a!) keys, "
    "Tensor(b!) scales) -> ()"
)
def gather_keys(*arguments: Tensor | bool | None) -> None:
    _gather_keys(*arguments, get_num_threads())


@op("(Tensor(a!) cache, Tensor keys, Tensor slots, bool power_of_two_scales, bool preshuffled=False) -> ()")
def store_keys(
    cache: Tensor, keys: Tensor, slots: Tensor, power_of_two_scales: bool, preshuffled: bool = False
) -> None:
    _store_keys(cache, keys, slots, power_of_two_scales, preshuffled, get_num_threads())


def _empty_cache(num_pages: int, page_size: int, device: torch.device, fp4: bool = False) -> Tensor:
    key_bytes = FP4_KEY_BYTES if fp4 else FP8_KEY_BYTES
    return torch.empty((num_pages, page_size, 1, key_bytes), dtype=torch.uint8, device=device)


@op("(SymInt num_pages, SymInt page_size, Device device, bool fp4=False) -> Tensor", fake=_empty_cache)
def new_cache(num_pages: int, page_size: int, device: torch.device, fp4: bool = False) -> Tensor:
    LIBRARY.check_cache_size(num_pages, page_size)
    return _empty_cache(num_pages, page_size, device, fp4).zero_()


@op("(Tensor(a!) cache, Tensor ckv, Tensor? kpe, Tensor slots, bool power_of_two_scales) -> ()")
def store_mla_tokens(*arguments: Tensor | bool | None) -> None:
    _store_mla_tokens(*arguments, get_num_threads())


def _zeroed_mla_cache(num_pages: int, page_size: int, device: torch.device, v4: bool) -> Tensor:
    token_bytes, page_unit = (V4_TOKEN_BYTES, V4_VALUE_BYTES) if v4 else (V32_TOKEN_BYTES, 1)
    page_stride = (page_size * token_bytes + page_unit - 1) // page_unit * page_unit
    memory = torch.zeros(num_pages * page_stride, dtype=torch.uint8, device=device)
    return memory.as_strided(
        (num_pages, page_size, 1, token_bytes), (page_stride, token_bytes, token_bytes, 1)
    ).detach()


@op("(SymInt num_pages, SymInt page_size, Device device, bool v4) -> Tensor", fake=_zeroed_mla_cache)
def new_mla_cache(num_pages: int, page_size: int, device: torch.device, v4: bool) -> Tensor:
    LIBRARY.check_mla_cache_size(num_pages, page_size)
    return _zeroed_mla_cache(num_pages, page_size, device, v4)


def read_pages(cache: Tensor, page_ids: Tensor) -> None:
    """Reads the pages `page_ids`, int32 [n], and computes nothing: the benchmark's floor.

    It is no op, because a compiler would drop a call that has no effect.
    """
    check_tensors("read_pages", ("cache", "page_ids"), (cache, page_ids))
    LIBRARY.read_pages(cache, page_ids, get_num_threads())
