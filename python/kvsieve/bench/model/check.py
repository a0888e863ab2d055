"""Judges some rows of a layer's result: the picks by float32 scores, and the output by float32 attention to them."""

import torch
from torch import Tensor

from ..indexer.check import require
from .inputs import ModelBatch

_LEAST_OVERLAP = 0.9  # rounding to FP8 changes the picks whose scores are near the threshold
_TOLERANCE = 0.02  # of a row's norm


class ModelChecker:
    """It uses the untouched layer's projections, norms and RoPE, and expands the picked keys for each head."""

    def __init__(self, batch: ModelBatch) -> None:
        self._batch = batch
        self._layer = layer = batch.new_layer()
        self._x = batch.x[0, batch.checked_rows]
        self._q_lora = layer.q_a_layernorm(layer.q_a_proj(self._x))

    def picks_and_output(self, result: tuple[Tensor, Tensor]) -> None:
        output, picks = result
        rows = self._batch.checked_rows
        require(output.isfinite().all(dim=1), self._batch.position_ids[0], "is not finite")

        chosen = [line[(line >= 0) & (line <= row)].long().unique() for row, line in zip(rows, picks, strict=True)]
        counts = (rows + 1).clamp(max=self._batch.case.k)
        require(rows.new_tensor([len(line) for line in chosen]) == counts, rows, "has too few picks")
        scores = self._scores()
        thresholds = scores.sort(dim=1, descending=True).values.gather(1, counts[:, None] - 1)
        shared = torch.stack([best[line].sum() for best, line in zip(scores >= thresholds, chosen, strict=True)])
        require(shared >= _LEAST_OVERLAP * counts, rows, "lacks too many of its best keys")

        expected = torch.stack([self._output(index, line) for index, line in enumerate(chosen)]).float()
        errors = (output[rows].float() - expected).norm(dim=1)
        require(errors <= _TOLERANCE * expected.norm(dim=1), rows, "is not the attention to its picks")

    def _rotated(self, vectors: Tensor, positions: Tensor, *, interleaved: bool) -> Tensor:
        """RoPE on [n, H, 64], in float32."""
        modeling = self._batch.modeling
        rotate = modeling.apply_rotary_pos_emb_interleave if interleaved else modeling.apply_rotary_pos_emb
        cos, sin = (part[0, positions].float() for part in self._batch.angles)
        rotated: Tensor = rotate(vectors.float(), vectors.float(), cos, sin)[0]
        return rotated

    def _scores(self) -> Tensor:
        batch, indexer = self._batch, self._layer.indexer
        rows, columns = batch.checked_rows, batch.position_ids[0]
        q = indexer.wq_b(self._q_lora).unflatten(1, (indexer.n_heads, -1)).float()
        keys = indexer.k_norm(indexer.wk(batch.x[0]))[:, None].float()
        for vectors, positions in ((q, rows), (keys, columns)):
            turned = vectors[:, :, : indexer.qk_rope_head_dim]
            turned.copy_(self._rotated(turned, positions, interleaved=False))
        scores = torch.einsum("rh,rhs->rs", indexer.weights_proj(self._x).float(), (q @ keys[:, 0].T).relu_())
        return scores.masked_fill_(columns > rows[:, None], -torch.inf)

    def _output(self, index: int, picks: Tensor) -> Tensor:
        batch, layer = self._batch, self._layer
        q = layer.q_b_proj(self._q_lora[index]).view(1, layer.num_heads, -1).float()
        q_pe = q[:, :, layer.qk_nope_head_dim :]
        q_pe.copy_(self._rotated(q_pe, batch.checked_rows[index : index + 1], interleaved=True))

        ckv, kpe = layer.kv_a_proj_with_mqa(batch.x[0, picks]).split(layer.kv_lora_rank, dim=1)
        kpe = self._rotated(kpe[:, None], picks, interleaved=True)[:, 0]
        keys, values = (
            part[0].float() for part in layer.expand_kv(layer.kv_a_layernorm(ckv)[None, None], kpe[None, None])
        )
        shares = (layer.scaling * q.transpose(0, 1) @ keys.mT).softmax(dim=2)
        output: Tensor = layer.o_proj((shares @ values).flatten().to(batch.x.dtype))
        return output
