"""The indexer layers of GLM-5.3-Flash and Qwen, which have a key for each pool of tokens and pick tokens."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import kvsieve
from kvsieve._calls.prepare import HEAD_DIM, PreparedQueries
from kvsieve._core.arguments import DeviceLike, as_int, check_tensors
from kvsieve._core.library import MAX_K
from kvsieve.nn._compressing import CompressingIndexer
from kvsieve.nn._config import Config
from kvsieve.nn._families import GLM5_NEXT, QWEN, Family, read_config
from kvsieve.nn._loading import Sources
from kvsieve.nn._modules import HeadNorm, KeyCompressor
from kvsieve.nn._rotation import attention_rope

_MAX_TOKEN_PAGE_SIZE = 1 << 16


class _PoolingIndexer(CompressingIndexer):
    """Its k counts pools."""

    _lacks = ("out_positions", "candidates", "out_candidates")

    def _read_pool_size(self, family: Family, config: Config, name: str) -> None:
        self.tokens_per_key = size = config.size(name)
        if self.k % size != 0 or self.k + size > MAX_K:
            raise config.error(f"config.{family.picks_key} is {self.k}, expected a multiple of {size} below {MAX_K}")
        self.k //= size

    def _picks_shape(self) -> tuple[int, ...]:
        return ((self.k + 1) * self.tokens_per_key - 1,)

    def _check_picking(self, x: Tensor, cache: Tensor, block_table: Tensor, picking: dict[str, Any]) -> None:
        super()._check_picking(x, cache, block_table, picking)
        size = as_int(self._name, "token_page_size", picking["token_page_size"])
        if not 1 <= size <= _MAX_TOKEN_PAGE_SIZE:
            raise ValueError(f"{self._name}: token_page_size is {size}, expected 1 to {_MAX_TOKEN_PAGE_SIZE}")
        if (table := picking["token_table"]) is None:
            return
        check_tensors(self._name, ("token_table",), (table,))
        if table.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{self._name}: token_table has dtype {table.dtype}, expected torch.int32 or torch.int64")
        if table.ndim != 2 or table.shape[:1] != block_table.shape[:1] or table.device != x.device:
            raise ValueError(
                f"{self._name}: token_table has shape {list(table.shape)} on {table.device}, "
                f"expected the lines of block_table on {x.device}"
            )

    def _pick(self, prepared: PreparedQueries, cache: Tensor, block_table: Tensor, picking: dict[str, Any]) -> None:
        kvsieve.index_topk_pooled(
            prepared.q, cache, prepared.weights, prepared.seq_lens, block_table, self.k, self.tokens_per_key, **picking
        )


class Glm5NextIndexer(_PoolingIndexer):
    """The indexer of GLM-5.3-Flash, whose keys are gated pools without RoPE. Arguments are as in V3.2's."""

    _pooling = "gated"
    _token_values = 2 * HEAD_DIM
    _sources: ClassVar[Sources] = {
        "compressor.wkv_gate.weight": (("wk.weight",), ("index_kpool_compress_gate",)),
        "compressor.ape": (("index_kpool_compress_ape",),),
        "compressor.norm.weight": (("k_norm.weight",),),
        "compressor.norm.bias": (("k_norm.bias",),),
    }

    def __init__(
        self,
        config: object,
        *,
        hadamard: bool = True,
        power_of_two_scales: bool = True,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        family, config = read_config(self, config, GLM5_NEXT)
        family = family._replace(hadamard=hadamard, power_of_two_scales=power_of_two_scales)
        super().__init__(family, config, None, device, dtype)
        self._read_pool_size(family, config, "index_kpool")
        norm = HeadNorm(family.eps(config), device, has_bias=True)
        self.compressor = KeyCompressor(self.hidden_size, HEAD_DIM, self.tokens_per_key, norm, self._weight().dtype)
        self.requires_grad_(False)

    def _project_keys(self, x: Tensor) -> Tensor:
        return self._for_state(self.compressor.wkv_gate(x))

    def _norm(self) -> kvsieve.Norm:
        return self.compressor.norm.argument()

    def _position_bias(self) -> Tensor:
        return self.compressor.ape


class QwenIndexer(_PoolingIndexer):
    """The indexer of Qwen3.8-Flash-Next and Qwen4, whose keys are mean pools. Arguments are as in V3.2's.

    RoPE follows a token's place in its request, so it serves text and not the positions that images bring.
    """

    _pooling = "mean"

    def __init__(
        self,
        config: object,
        *,
        max_positions: int | None = None,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        family, config = read_config(self, config, QWEN)
        super().__init__(family, config, attention_rope(config, max_positions, config.size("head_dim")), device, dtype)
        self._read_pool_size(family, config, "indexer_compress_ratio")
        self.head_dim = self._token_values = config.size("indexer_head_dim")
        width = (self.num_heads + 1) * self.head_dim
        self.index_qk_proj = nn.Linear(self.hidden_size, width, bias=False, device=device, dtype=dtype)
        self.q_layernorm = HeadNorm(family.eps(config), device, unit_offset=True, dim=self.head_dim)
        self.k_layernorm = HeadNorm(family.eps(config), device, unit_offset=True, dim=self.head_dim)
        self.requires_grad_(False)

    def _weight(self) -> Tensor:
        return self.index_qk_proj.weight

    def _project_at_once(self, x: Tensor) -> tuple[Tensor, Tensor]:
        heads = self._for_state(self.index_qk_proj(x)).unflatten(1, (self.num_heads + 1, self.head_dim))
        return heads[:, :-1], heads[:, -1]

    def _project_queries(self, source: Tensor, positions: Tensor) -> Tensor:
        q: Tensor = nn.functional.linear(source, self._weight()[: -self.head_dim])
        return q.view(source.shape[0], self.num_heads, self.head_dim)

    def _project_keys(self, x: Tensor) -> Tensor:
        return self._for_state(nn.functional.linear(x, self._weight()[-self.head_dim :]))

    def _query_norm(self) -> kvsieve.Norm:
        return self.q_layernorm.argument()

    def _norm(self) -> kvsieve.Norm:
        return self.k_layernorm.argument()
