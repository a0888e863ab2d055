"""DeepSeek-V3.2 and its kin: attention over each row's picks, where they lie in vLLM's cache."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view, triton_convert_req_index_to_global_index

import kvsieve
from kvsieve.integrations._engines import shared_workspace

from ._packages import why_leave_mla

_WIDTHS = (512, 64)  # of a token's latent and positional values


class SparseAttention:
    """Comes before one of vLLM's implementations among a class's bases."""

    scale: float
    kv_cache_dtype: str
    topk_indices_buffer: Tensor
    uses_kvsieve = False  # until the model has loaded, and for every other model

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Where ranks have exchanged their queries, `q` is one tensor and may have the heads of all ranks."""
        rows, heads = (q[0] if isinstance(q, tuple) else q).shape[:2]
        is_prefill = rows > metadata.num_decode_tokens
        if not self.uses_kvsieve or why_leave_mla(cache.device, heads=heads, is_prefill=is_prefill):
            return super().forward_mqa(q, cache, metadata, layer)  # type: ignore[misc, no-any-return]

        tokens, block_stride = flat_kv_row_view(cache, metadata.block_size)
        positions = self.topk_indices_buffer[metadata.topk_start : metadata.topk_start + rows]
        slots, counts = triton_convert_req_index_to_global_index(
            metadata.req_id_per_token[:rows], metadata.block_table, positions, BLOCK_SIZE=metadata.block_size,
            BLOCK_STRIDE_ROWS=block_stride, NUM_TOPK_TOKENS=positions.shape[1], return_valid_counts=True,
        )  # fmt: skip
        q_nope, q_pe = q if isinstance(q, tuple) else q.tensor_split(_WIDTHS[:1], 2)
        pages = tokens[:, None]
        ckv, kpe = pages.split(_WIDTHS, 2) if pages.shape[2] == sum(_WIDTHS) else (pages, None)
        if not q_pe.shape[2] and pages.shape[2] != _WIDTHS[0]:
            q_pe = q_nope.new_zeros(rows, heads, _WIDTHS[1])  # an FP8 token has room for what this model lacks
        out, _ = kvsieve.sparse_mla_attention(
            q_nope, q_pe if q_pe.shape[2] else None, ckv, kpe, slots, self.scale, slot_counts=counts,
            batch_invariant=envs.VLLM_BATCH_INVARIANT, workspace=shared_workspace(cache.device),
        )  # fmt: skip
        return out, None
