"""The compiled preparation calls, as plain functions and as ops."""

from torch import Tensor, get_num_threads

from kvsieve._library import LIBRARY
from kvsieve._ops import op

Argument = Tensor | float | None

_COMMON = "Tensor positions, Tensor table, bool interleaved, bool last, bool hadamard, bool power_of_two_scales"
_QUERIES = (
    "Tensor q, Tensor weights, float? weight_scale, int tokens_per_key, "
    "Tensor(a!) out_q, Tensor(b!)? out_q_scales, Tensor(c!) out_weights, Tensor(d!) out_seq_lens"
)
_KEYS = (
    "Tensor(e!) cache, Tensor keys, Tensor block_table, Tensor? q_indptr, Tensor? table_rows, "
    "Tensor norm_weight, Tensor? norm_bias, float eps, Tensor? position_bias, Tensor(f!)? state, Tensor? state_rows, "
    "bool preshuffled"
)

_prepare_queries = LIBRARY.prepare_queries
_prepare_keys = LIBRARY.prepare_keys
_prepare_step = LIBRARY.prepare_step
_scale_weights = LIBRARY.scale_weights


@op(f"({_COMMON}, {_QUERIES}) -> ()")
def prepare_queries(*arguments: Argument) -> None:
    _prepare_queries(*arguments, get_num_threads())


@op(f"({_COMMON}, {_KEYS}) -> ()")
def prepare_keys(*arguments: Argument) -> None:
    _prepare_keys(*arguments, get_num_threads())


@op(f"({_COMMON}, {_QUERIES}, {_KEYS}) -> ()")
def prepare_step(*arguments: Argument) -> None:
    _prepare_step(*arguments, get_num_threads())


@op("(Tensor weights, float weight_scale, Tensor q_scales, Tensor(a!) out) -> ()")
def scale_weights(*arguments: Argument) -> None:
    _scale_weights(*arguments, get_num_threads())
