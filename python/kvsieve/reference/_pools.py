"""Picking pools of tokens."""

import torch
from torch import Tensor

from kvsieve.reference._cache import _capacity, _owners
from kvsieve.reference._indexer import _pages_of, _Query, index_topk


def index_topk_pooled(
    q: _Query,
    cache: Tensor,
    weights: Tensor | None,
    token_lens: Tensor,
    block_table: Tensor,
    k: int,
    pool_size: int,
    *,
    token_table: Tensor | None = None,
    token_page_size: int = 64,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    max_seq_len: int | None = None,
    layout: str = "plain",
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Returns int32 [T, (k + 1) * pool_size - 1]: the tokens of the k best full pools and of the open one, then -1."""
    _, lines = _owners(len(token_lens), q_indptr, table_rows, block_table)
    most = (_capacity(_pages_of(cache, layout), block_table) + 1) * pool_size - 1
    if token_table is not None:
        most = min(most, token_table.shape[1] * token_page_size)
    lengths = token_lens.flatten().long().clamp(0, most) * (lines >= 0)
    pools = torch.empty(len(lengths), k, dtype=torch.int32, device=lengths.device)
    index_topk(
        q,
        cache,
        weights,
        lengths // pool_size,
        block_table,
        k,
        q_indptr=q_indptr,
        table_rows=table_rows,
        layout=layout,
        out_positions=pools,
    )
    tokens = _tokens_of(pools, lengths, pool_size)
    if token_table is not None:
        tokens = _token_slots(tokens, token_table, lines, token_page_size)
    return tokens.int() if out is None else out.copy_(tokens)


def _tokens_of(pools: Tensor, lengths: Tensor, pool_size: int) -> Tensor:
    """The positions in each row's picked pools [T, k] and in its open one, packed."""
    pools = torch.cat([pools.long(), lengths[:, None] // pool_size], dim=1)
    tokens = (pools[:, :, None] * pool_size + torch.arange(pool_size, device=pools.device)).flatten(1)
    is_padding = (tokens < 0) | (tokens >= lengths[:, None])
    return tokens.masked_fill(is_padding, -1).gather(1, is_padding.byte().argsort(dim=1, stable=True))[:, :-1]


def _token_slots(tokens: Tensor, table: Tensor, lines: Tensor, page_size: int) -> Tensor:
    rows, columns = (tokens >= 0).nonzero(as_tuple=True)
    positions, slots = tokens[rows, columns], tokens.clone()
    pages = table[lines[rows], positions // page_size].long()
    has_slots = (pages >= 0) & (pages < (2**31 - 1) // page_size)
    slots[rows, columns] = torch.where(has_slots, pages * page_size + positions % page_size, -1)
    return slots
