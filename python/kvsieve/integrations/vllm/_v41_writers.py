"""DeepSeek-V4.1: all that is quantised to FP4. vLLM's kernels for it have an instruction that Hopper lacks."""

from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v41.attention import DeepseekV4Indexer
from vllm.models.deepseek_v41.compressor import DeepseekCompressor

import kvsieve


class Compressor(DeepseekCompressor):  # type: ignore[misc]
    """vLLM still pools and normalises the latents."""

    table: Tensor  # of RoPE, set when the model has loaded

    def insert_cache(self, latent: Tensor | None, positions: Tensor, _rope: object) -> None:
        if latent is None:  # a run without caches
            return
        slots = get_forward_context().attn_metadata[self.k_cache_prefix].slot_mapping
        cache, rows = self._static_forward_context[self.k_cache_prefix].kv_cache, slots.shape[0]
        if self.compress_ratio == 2:
            # Only a pair's second row has a latent, which takes the position of the first. The other is padding.
            positions = (positions - 1).where((positions & 1).bool(), -1)
        kvsieve.prepare_latents(
            cache, latent[:rows], positions[:rows], None, None, self.table,
            slots=slots, v41_rounding=True, format="v41_fp4_new",
        )  # fmt: skip


class Indexer(DeepseekV4Indexer):  # type: ignore[misc]
    table: Tensor  # as in `Compressor`

    def _rotation(self) -> kvsieve.Rotation:
        return kvsieve.Rotation(self.table, interleaved=True, last=True, hadamard=False, v41_rounding=True)

    def _produce_k(self, latent: Tensor | None, positions: Tensor, _rope: object) -> None:
        if latent is None:
            return
        slots = get_forward_context().attn_metadata[self.k_cache.prefix].slot_mapping
        rows, norm = slots.shape[0], kvsieve.Norm(self.k_norm.weight.float(), eps=self.k_norm.variance_epsilon)
        kvsieve.prepare_keys(
            self.k_cache.kv_cache, self.wk(latent)[0][:rows], positions[:rows], None, norm, self._rotation(),
            slots=slots, tokens_per_key=self.compress_ratio,
        )  # fmt: skip

    def forward_q(
        self, qr: Any, qr_scale: Tensor | None, weights: Tensor, positions: Tensor, _rope: object
    ) -> tuple[Tensor, Tensor, Tensor]:
        q = self._wq_b_proj(qr, qr_scale).view(-1, self.n_head, self.head_dim)
        (values, scales), scaled, _ = kvsieve.prepare_queries(q, weights, positions, self._rotation(), format="fp4")
        return values, scales, scaled
