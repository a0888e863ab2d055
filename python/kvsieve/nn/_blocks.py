"""The indexer layer of MiniMax-M3, each of whose heads picks blocks."""

from typing import Any

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve._calls.prepare import HEAD_DIM, UNSCALED_DTYPES, PreparedQueries, format_of
from kvsieve._core.arguments import DeviceLike
from kvsieve.nn._families import MINIMAX, read_config
from kvsieve.nn._layer import Indexer
from kvsieve.nn._modules import HeadNorm
from kvsieve.nn._rotation import attention_rope

_MAX_HEADS = 16


class MiniMaxM3Indexer(Indexer):
    """It needs a cache without scales, and its k and `keep` count blocks. Arguments are as in V3.2's."""

    _lacks = ("out_positions", "candidates", "out_candidates", "prefix_groups", "token_table")

    def __init__(
        self,
        config: object,
        *,
        max_positions: int | None = None,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        family, config = read_config(self, config, MINIMAX)
        super().__init__(family, config, attention_rope(config, max_positions, config.size("head_dim")), device, dtype)
        config.size(family.heads_key, _MAX_HEADS)
        self.block_size = config.size("index_block_size")
        if config.get("index_local_blocks") is None:
            raise config.error("config has no index_local_blocks, expected 0 or more")
        self.keep = config.ends("index_init_blocks", "index_local_blocks", self.k)
        self.q_proj = nn.Linear(self.hidden_size, self.num_heads * HEAD_DIM, bias=False, device=device, dtype=dtype)
        self.k_proj = nn.Linear(self.hidden_size, HEAD_DIM, bias=False, device=device, dtype=dtype)
        self.q_norm = HeadNorm(family.eps(config), device, unit_offset=True)
        self.k_norm = HeadNorm(family.eps(config), device, unit_offset=True)
        self.requires_grad_(False)

    def _weight(self) -> Tensor:
        return self.k_proj.weight

    def _project_queries(self, source: Tensor, positions: Tensor) -> Tensor:
        q: Tensor = self.q_proj(source).unflatten(1, (self.num_heads, HEAD_DIM))
        return q

    def _project_keys(self, x: Tensor) -> Tensor:
        keys: Tensor = self.k_proj(x)
        return keys

    def _query_norm(self) -> kvsieve.Norm:
        return self.q_norm.argument()

    def _norm(self) -> kvsieve.Norm:
        return self.k_norm.argument()

    def _picks_shape(self) -> tuple[int, ...]:
        return self.num_heads, self.k

    def _check_picking(self, x: Tensor, cache: Tensor, block_table: Tensor, picking: dict[str, Any]) -> None:
        if format_of(self._name, cache) not in UNSCALED_DTYPES:
            raise TypeError(f"{self._name}: cache has scales, expected bfloat16 or float8_e4m3fn keys without them")
        out, shape = picking["out"], [x.shape[0], self.num_heads, self.k]
        if list(out.shape) != shape or not out.is_contiguous():
            raise ValueError(f"{self._name}: out has shape {list(out.shape)}, expected a contiguous {shape}")
        super()._check_picking(x, cache, block_table, {**picking, "out": out[:, 0]})

    def _pick(self, prepared: PreparedQueries, cache: Tensor, block_table: Tensor, picking: dict[str, Any]) -> None:
        assert isinstance(prepared.q, Tensor)
        keywords = {name: value for name, value in picking.items() if name not in ("layout", "max_seq_len")}
        kvsieve.index_topk_blocks(
            prepared.q, cache, prepared.seq_lens, block_table, self.k, self.block_size, keep=self.keep, **keywords
        )
