"""A batch as FlashInfer's MLA wrapper is told of it, and the three ways in which a plan keeps it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvsieve._core.arguments import check_tensors


@dataclass(frozen=True)
class MLAPlanMetadata:
    """A batch of B requests, with a list of pages (CSR), a block table (dense) or both.

    Args:
        qo_indptr, kv_indptr: [B + 1] or longer, where each request's rows and page ids start.
        kv_indices: the page ids.
        kv_len_arr: [B], each request's number of keys.
        cum_seq_lens_q, block_tables, seq_lens: [B + 1], [B, P] and [B], the same with a table.
        max_q_len: ignored.
    """

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor) -> "MLAPlanMetadata":
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls, cum_seq_lens_q: Tensor, block_tables: Tensor, seq_lens: Tensor, max_q_len: int | None = None
    ) -> "MLAPlanMetadata":
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(
        cls,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        *,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> "MLAPlanMetadata":
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr, cum_seq_lens_q, block_tables, seq_lens, max_q_len)


class Batch(NamedTuple):
    """The arguments of `mla_attention` that have these names."""

    q_indptr: Tensor
    kv_indptr: Tensor | None  # None with a table
    kv_indices: Tensor
    kv_lens: Tensor


_LIST_NAMES = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")
_TABLE_NAMES = ("cum_seq_lens_q", "block_tables", "seq_lens")


def checked_list(call: str, *arrays: Tensor | None) -> tuple[Tensor, ...]:
    return _checked(call, _LIST_NAMES, arrays)


def read_batch(call: str, metadata: MLAPlanMetadata, page_size: int, prefer_table: bool) -> Batch:
    """One of the forms that it holds."""
    listed = (metadata.qo_indptr, metadata.kv_indptr, metadata.kv_indices, metadata.kv_len_arr)
    tabled = (metadata.cum_seq_lens_q, metadata.block_tables, metadata.seq_lens)
    has_list, has_table = (any(array is not None for array in arrays) for arrays in (listed, tabled))
    if has_table and (prefer_table or not has_list):
        q_indptr, table, lengths = _checked(call, _TABLE_NAMES, tabled)
        if len(q_indptr) != len(lengths) + 1 or len(table) != len(lengths):
            raise ValueError(
                f"{call}: cum_seq_lens_q and block_tables have {len(q_indptr)} and {len(table)} entries, "
                f"expected {len(lengths) + 1} and {len(lengths)} to match seq_lens"
            )
        if lengths.is_cpu:
            _check_lengths(call, "seq_lens", lengths, torch.full_like(lengths, table.shape[1]), page_size)
        return Batch(q_indptr, None, table, lengths)

    q_indptr, kv_indptr, page_ids, lengths = checked_list(call, *listed)
    end = len(lengths) + 1
    for name, indptr in (("qo_indptr", q_indptr), ("kv_indptr", kv_indptr)):
        if len(indptr) < end:
            raise ValueError(f"{call}: {name} has {len(indptr)} entries, expected {end} to match kv_len_arr")
    if lengths.is_cpu and kv_indptr.is_cpu:
        _check_lengths(call, "kv_len_arr", lengths, kv_indptr[:end].clamp(max=len(page_ids)).diff(), page_size)
    return Batch(q_indptr, kv_indptr, page_ids, lengths)


def trimmed(batch: Batch) -> Batch:
    """The lengths say how many requests there are."""
    end = len(batch.kv_lens) + 1
    kv_indptr = None if batch.kv_indptr is None else batch.kv_indptr[:end]
    return batch._replace(q_indptr=batch.q_indptr[:end], kv_indptr=kv_indptr)


def snapshot(batch: Batch, device: torch.device) -> Batch:
    """As in FlashInfer, all is fixed here but a list of page ids on the device, which each `run` reads."""
    q_indptr, kv_lens = _copied(batch.q_indptr, device), _copied(batch.kv_lens, device)
    if batch.kv_indptr is None:
        return Batch(q_indptr, None, _copied(batch.kv_indices, device), kv_lens)
    return Batch(q_indptr, _copied(batch.kv_indptr, device), _moved(batch.kv_indices, device), kv_lens)


def in_place(call: str, batch: Batch, device: torch.device, for_graph: bool) -> Batch:
    """Each `run` reads the arrays that are on the device where they lie."""
    if for_graph and any(array is not None and array.device != device for array in batch):
        raise ValueError(f"{call}: an array is not on {device}, expected all there with use_cuda_graph and no buffers")
    kv_indptr = None if batch.kv_indptr is None else _moved(batch.kv_indptr, device)
    return Batch(
        _moved(batch.q_indptr, device), kv_indptr, _moved(batch.kv_indices, device), _moved(batch.kv_lens, device)
    )


def in_buffers(call: str, batch: Batch, buffers: tuple[Tensor, ...], page_size: int) -> Batch:
    """Copies the batch into the four buffers, as a list. Nothing is written if it does not fit."""
    q_indptr, kv_indptr, page_ids, lengths = batch
    if kv_indptr is None:
        kv_indptr, page_ids = _as_list(call, page_ids, lengths, page_size)
    sources = (q_indptr, kv_indptr, page_ids, lengths)
    targets = (buffers[0], buffers[1], buffers[2][: len(page_ids)], buffers[3])
    for name, target, source in zip(_LIST_NAMES, targets, sources, strict=True):
        if len(target) != len(source):
            raise ValueError(
                f"{call}: {name} has {len(source)} entries, expected {'at most ' if name == 'kv_indices' else ''}"
                f"the {len(target)} of its buffer, as use_cuda_graph is set"
            )
    for target, source in zip(targets, sources, strict=True):
        _copy(target, source)
    return Batch._make(buffers)


def _as_list(call: str, table: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Returns kv_indptr and kv_indices. It waits for the device, since the list's size depends on the lengths."""
    table, lengths = table.cpu(), lengths.cpu()
    _check_lengths(call, "seq_lens", lengths, torch.full_like(lengths, table.shape[1]), page_size)
    used = torch.arange(table.shape[1], device="cpu") * page_size < lengths[:, None]
    return torch.nn.functional.pad(used.sum(1).cumsum(0), (1, 0)), table[used]


def _checked(call: str, names: tuple[str, ...], arrays: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
    check_tensors(call, names, arrays)
    tensors = tuple(array for array in arrays if array is not None)
    for name, array in zip(names, tensors, strict=True):
        if array.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{call}: {name} has dtype {array.dtype}, expected torch.int32 or torch.int64")
        rank, expected = (2, "two dimensions") if name == "block_tables" else (1, "one dimension")
        if array.ndim != rank:
            raise ValueError(f"{call}: {name} has shape {list(array.shape)}, expected {expected}")
    return tensors


def _check_lengths(call: str, name: str, lengths: Tensor, pages: Tensor, page_size: int) -> None:
    """For arrays on the CPU. The kernels would attend to the keys that the pages hold, and no more."""
    capacities = pages.long() * page_size
    wrong = (lengths < 0) | (lengths > capacities)
    if wrong.any():
        request = int(wrong.nonzero()[0])
        raise ValueError(
            f"{call}: {name}[{request}] is {int(lengths[request])}, "
            f"expected 0 to {int(capacities[request])}, the keys that its pages hold"
        )


def _copy(target: Tensor, source: Tensor) -> Tensor:
    """Does not wait for the device, yet leaves the caller free to overwrite `source` at once."""
    if target.is_cuda and not source.is_cuda and source.is_pinned():
        source = torch.empty(source.shape, dtype=source.dtype, device="cpu").copy_(source)
    return target.copy_(source, non_blocking=target.is_cuda)


def _copied(array: Tensor, device: torch.device) -> Tensor:
    return _copy(torch.empty_like(array, device=device), array)


def _moved(array: Tensor, device: torch.device) -> Tensor:
    return array if array.device == device else _copied(array, device)
