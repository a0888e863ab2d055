"""The `forward` of MiniMax-M3's indexer. Its blocks count columns, and so include padding."""

from typing import Any

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve.integrations.transformers._attending import modeling
from kvsieve.integrations.transformers._chunks import in_chunks
from kvsieve.integrations.transformers._inference import with_cache_named
from kvsieve.integrations.transformers._picking import unscaled

_PAGE_SIZE = 32


class Blocks:
    """Says which columns of which blocks the last rows see."""

    def __init__(self, size: int, counts: Tensor, num_rows: int) -> None:
        self.size, width = size, counts.shape[1] - 1
        columns = torch.arange(width, device=counts.device)
        # Counts are negative where a static cache is still unused, and the keys start at its first place.
        self.is_token = counts.diff(dim=1).gather(1, (columns - counts[:, :1]).clamp(max=width - 1)) > 0
        self.ends = (columns[width - num_rows :] + counts[:, :1] + 1).int()  # [B, S], past each row's own column

    def columns(self, blocks: Tensor, rows: slice) -> Tensor:
        """Of blocks [B, rows, H, k]: [B, rows, H, k * size], with -1 for each that its row does not see."""
        offsets = torch.arange(self.size, dtype=blocks.dtype, device=blocks.device)
        columns = (blocks[..., None] * self.size + offsets).flatten(3)
        places = columns.clamp(0, self.is_token.shape[1] - 1).flatten(1).long()
        is_seen = (columns >= 0) & (columns < self.ends[:, rows, None, None])
        return columns.masked_fill_(~(is_seen & self.is_token.gather(1, places).view_as(columns)), -1)

    def are_seen(self, blocks: Tensor) -> Tensor:
        """For each of blocks [B, S, H, k], whether its row sees a token in it."""
        before = nn.functional.pad(self.is_token.cumsum(dim=1), (1, 0))
        first, ends = blocks.long() * self.size, self.ends[:, :, None, None]
        bounds = (bound.minimum(ends).clamp(min=0).flatten(1) for bound in (first, first + self.size))
        earlier, later = (before.gather(1, bound).view_as(blocks) for bound in bounds)
        return later > earlier

    def as_result(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """What the untouched indexer returns for blocks [B, S, H, k]."""
        return blocks.transpose(1, 2).long(), self.columns(blocks.long(), slice(None)).transpose(1, 2)


def packed_first(picks: Tensor) -> Tensor:
    """With each -1 behind the picks, whose order stays."""
    return picks.gather(-1, (picks < 0).byte().argsort(dim=-1, stable=True))


@torch.no_grad()
def indexer(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    *,
    for_kernel: bool = False,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """With `for_kernel` it returns only int32 [B, S, H, k], in which a block of padding may stand for -1."""
    x, counts, dim = hidden_states, attention_mask, layer.head_dim
    cache = with_cache_named(keywords).get("cache") if cache is None else cache
    lines, num_rows = x.shape[:2]
    q, keys = layer.q_norm(layer.q_proj(x).unflatten(2, (-1, dim))), layer.k_norm(layer.k_proj(x)[:, :, None])
    cos, sin = (angles[..., :dim] for angles in position_embeddings)
    q, keys = modeling(layer).apply_rotary_pos_emb(q, keys, cos, sin, unsqueeze_dim=2)
    keys = keys[:, :, 0]
    if cache is not None:
        every_column = torch.arange(counts.shape[1], device=counts.device) + counts[:, :1]
        keys = cache.update_compressed_states(keys, layer.layer_idx, every_column, num_rows)

    seen = Blocks(layer.block_size, counts, num_rows)
    width = seen.is_token.shape[1]
    # A block's score leaves out those that are NaN.
    keys = keys[:, :width].masked_fill(~seen.is_token[:, :, None], torch.nan)
    pages = unscaled(nn.functional.pad(keys, (0, 0, 0, -width % _PAGE_SIZE))).view(-1, _PAGE_SIZE, dim)
    table = torch.arange(len(pages), dtype=torch.int32, device=pages.device).view(lines, -1)
    k = min(layer.topk_blocks, -(-width // layer.block_size))

    def pick_rows(rows: slice) -> Tensor:
        ends = seen.ends[:, rows]
        q_indptr = torch.arange(lines + 1, dtype=torch.int32, device=pages.device) * ends.shape[1]
        picks: Tensor = kvsieve.index_topk_blocks(
            unscaled(q[:, rows]), pages, ends.flatten(), table, k, layer.block_size,
            keep=(0, min(layer.local_blocks, k)), q_indptr=q_indptr,
        )  # fmt: skip
        return picks.view(lines, -1, layer.num_heads, k)

    blocks = in_chunks(x, pick_rows)
    return blocks if for_kernel else seen.as_result(packed_first(blocks.masked_fill(~seen.are_seen(blocks), -1)))
