"""The declarations of the preparation calls."""

import torch

from kvsieve._calls.attention_ops import rows_and_heads
from kvsieve._core.library import ROPE_DIM
from kvsieve._core.ops import declare

_COMMON = "Tensor positions, Tensor table, bool interleaved, bool last, bool hadamard, bool power_of_two_scales"
_QUERIES = (
    "Tensor q, Tensor weights, float? weight_scale, int tokens_per_key, "
    "Tensor(a!) out_q, Tensor(b!)? out_q_scales, Tensor(c!) out_weights, Tensor(d!) out_seq_lens"
)
_KEYS = (
    "Tensor(e!) cache, Tensor keys, Tensor? block_table, Tensor? q_indptr, Tensor? table_rows, "
    "Tensor norm_weight, Tensor? norm_bias, float eps, Tensor? position_bias, Tensor(f!)? state, Tensor? state_rows, "
    "Tensor? prefix_lens, bool preshuffled, Tensor? slots=None"
)
_LABELS = {
    "table": "rotation.table",
    "eps": "norm.eps",
    **{f"norm_{field}": f"norm.{field}" for field in ("weight", "bias")},
    **{f"out_{field}": f"out.{field}" for field in ("q", "q_scales", "weights", "seq_lens")},
}

prepare_queries = declare("prepare_queries", f"{_COMMON}, {_QUERIES}, Tensor? q_indptr=None", labels=_LABELS)
prepare_keys = declare("prepare_keys", f"{_COMMON}, {_KEYS}", labels=_LABELS)
prepare_step = declare("prepare_step", f"{_COMMON}, {_QUERIES}, {_KEYS}", labels=_LABELS)
prepare_mla = declare(
    "prepare_mla",
    "Tensor positions, Tensor q_pe, Tensor ckv, Tensor? kpe, Tensor(a!) cache, Tensor(b!)? kpe_cache, "
    "Tensor? block_table, Tensor? q_indptr, Tensor? table_rows, Tensor? slots, Tensor? norm_weight, float eps, "
    "Tensor table, bool interleaved, bool power_of_two_scales, Tensor(c!) out",
    results={"out": lambda q_pe: q_pe.new_empty(*rows_and_heads(q_pe, 3), ROPE_DIM)},
    labels={"eps": "norm.eps", "norm_weight": "norm.weight"},
)
scale_weights = declare(
    "scale_weights",
    "Tensor weights, float weight_scale, Tensor q_scales, Tensor(a!) out",
    results={"out": lambda weights: weights.new_empty(*weights.shape[:2], 1, dtype=torch.float32)},
)
