"""The calls that turn a layer's projections into what `index_topk` and attention take."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvsieve._calls.cache import key_bytes_of
from kvsieve._core.arguments import as_pair, check_tensors, exceeds, is_preshuffled, rows_and_heads
from kvsieve._core.declare import Derived, declare
from kvsieve._core.library import FP4_KEY_BYTES, MAX_QUERIES, ROPE_DIM

HEAD_DIM = 128
WIDE_HEAD_DIM = 256  # only without scales
COMPRESSION_RATIO = 4
UNSCALED_DTYPES = {"unscaled_bf16": torch.bfloat16, "unscaled_fp8": torch.float8_e4m3fn}
_FORMATS = ("fp8", "fp4", *UNSCALED_DTYPES)
_POOLINGS = (None, "gated", "mean")

_Group = TypeVar("_Group")


class Rotation(NamedTuple):
    """What queries and keys both go through: RoPE on 64 of their values, then the Hadamard transform."""

    table: Tensor | None  # float32 [positions, 32, 2], the cosines and sines of `rope_table`; None for no RoPE
    interleaved: bool = False  # pairs are neighbours, and not 32 apart
    last: bool = False  # RoPE turns the last 64 values, and not the first
    hadamard: bool = True
    v41_rounding: bool = False  # rounds to bfloat16 after the norm and RoPE, and lets FP4 scales go down to 2^-126


class Norm(NamedTuple):
    """LayerNorm, or without a bias RMSNorm."""

    weight: Tensor  # float32 [128]; for `prepare_mla`, [512] in any float dtype
    bias: Tensor | None = None
    eps: float = 1e-6
    unit_offset: bool = False  # the gain is 1 + weight, as in the indexers of Qwen and MiniMax-M3


class Compressor(NamedTuple):
    """What pools tokens into keys. These shapes are V4's indexer's; `pooling` and `prepare_latents` have others."""

    position_bias: Tensor | None  # float32 [4, 256]; `prepare_latents` may go without, and the mean pooling has none
    state: Tensor  # [lines, n, 512] in the keys' dtype, n a power of two from 8: each request's last n tokens
    state_rows: Tensor | None = None  # [B]: each request's line; by default, its line of the block table
    prefix_lens: Tensor | None = None  # [B]: each request's leading tokens whose keys are cached, and so not stored


class PreparedQueries(NamedTuple):
    """The arguments of `index_topk` that have these names."""

    q: Tensor | tuple[Tensor, Tensor]  # [T, H, D] in the keys' dtype; for FP4, (int8 [T, H, 64], int32 [T, H])
    weights: Tensor  # float32 [T, H]
    seq_lens: Tensor  # int32 [T]


def format_of(call: str, cache: Tensor) -> str:
    """The `format` of the queries for a cache. The library refuses a cache that has none."""
    if not isinstance(cache, Tensor):
        check_tensors(call, ("cache",), (cache,))
    if cache.dtype == torch.bfloat16:
        return "unscaled_bf16"
    if cache.dtype == torch.float8_e4m3fn and cache.ndim > 2 and cache.shape[-1] in (HEAD_DIM, WIDE_HEAD_DIM):
        return "unscaled_fp8"
    return "fp4" if key_bytes_of(cache) == FP4_KEY_BYTES else "fp8"


def empty_queries(like: Tensor, rows: int, heads: int, format: str, dim: int = HEAD_DIM) -> PreparedQueries:
    q: Tensor | tuple[Tensor, Tensor]
    if format == "fp4":
        q = like.new_empty(rows, heads, dim // 2, dtype=torch.int8), like.new_empty(rows, heads, dtype=torch.int32)
    else:
        q = like.new_empty(rows, heads, dim, dtype=UNSCALED_DTYPES.get(format, torch.float8_e4m3fn))
    return PreparedQueries(q, like.new_empty(rows, heads, dtype=torch.float32), like.new_empty(rows, dtype=torch.int32))


def _group(call: str, name: str, value: _Group, kind: type[_Group]) -> _Group:
    if not isinstance(value, kind):
        raise TypeError(f"{call}: {name} has type {type(value).__name__}, expected a kvsieve.{kind.__name__}")
    return value


def _unscaled_flags(call: str, format: str) -> tuple[bool, ...]:
    if format not in _FORMATS:
        raise ValueError(f"{call}: format is {format!r}, expected {' or '.join(map(repr, _FORMATS))}")
    return format == "unscaled_bf16", format == "unscaled_fp8"


def _pooling_flags(call: str, pooling: str | None) -> tuple[bool, bool]:
    if pooling not in _POOLINGS:
        raise ValueError(f"{call}: pooling is {pooling!r}, expected {' or '.join(map(repr, _POOLINGS))}")
    return pooling == "gated", pooling == "mean"


def _query_norm(call: str, q_norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float | None, bool]:
    if q_norm is None:
        return None, None, None, False
    if _group(call, "q_norm", q_norm, Norm).weight is None:  # the library would take it for no norm
        check_tensors(call, ("q_norm.weight",), (q_norm.weight,))
    return q_norm


def _outputs(call: str, q: Tensor, format: str, out: PreparedQueries | None) -> tuple[Any, ...]:
    """Returns `out`, and then its tensors."""
    if out is None:
        check_tensors(call, ("q",), (q,))
        fits = q.ndim == 3 and not exceeds(q.shape[0] * q.shape[1], MAX_QUERIES)
        rows, heads = q.shape[:2] if fits else (0, 0)  # the library names a bad shape
        is_wide = fits and format in UNSCALED_DTYPES and q.shape[2] == WIDE_HEAD_DIM
        out = empty_queries(q, rows, heads, format, WIDE_HEAD_DIM if is_wide else HEAD_DIM)
    out_q, out_weights, out_seq_lens = _group(call, "out", out, PreparedQueries)
    is_fp4 = format == "fp4"
    if isinstance(out_q, tuple) != is_fp4:
        expected = (
            "the pair (values, scales) for FP4"
            if is_fp4
            else "a torch.Tensor for FP8"
            if format == "fp8"
            else "a torch.Tensor"
        )
        raise TypeError(f"{call}: out.q has type {type(out_q).__name__}, expected {expected}")
    values, scales = as_pair(call, "out.q", out_q) if isinstance(out_q, tuple) else (out_q, None)
    if is_fp4 and scales is None:
        check_tensors(call, ("out.q_scales",), (scales,))
    return out, values, scales, out_weights, out_seq_lens


def _compressor_fields(call: str, compressor: Compressor | None) -> tuple[Tensor | None, ...]:
    if compressor is None:
        return (None,) * len(Compressor._fields)
    _group(call, "compressor", compressor, Compressor)
    if compressor.state is None:  # the library may take it for no compressor
        check_tensors(call, ("state",), (compressor.state,))
    return compressor


_ROTATION: Derived = {Rotation._fields: lambda call, rotation: _group(call, "rotation", rotation, Rotation)}
_QUERIES: Derived = {
    ("out", "out_q", "out_q_scales", "out_weights", "out_seq_lens"): _outputs,
    ("q_norm_weight", "q_norm_bias", "q_eps", "q_unit_offset"): _query_norm,
}
COMPRESSOR: Derived = {Compressor._fields: _compressor_fields}
_KEYS: Derived = {
    **COMPRESSOR,
    ("gated_pooling", "mean_pooling"): _pooling_flags,
    ("norm_weight", "norm_bias", "eps", "unit_offset"): lambda call, norm: _group(call, "norm", norm, Norm),
    "preshuffled": is_preshuffled,
}
NORM_LABELS = {"norm_weight": "norm.weight", "norm_bias": "norm.bias", "eps": "norm.eps"}
_LABELS = {
    "table": "rotation.table",
    **NORM_LABELS,
    **{f"q_{name}": f"q_{label}" for name, label in NORM_LABELS.items()},
    **{f"out_{field}": f"out.{field}" for field in ("q", "q_scales", "weights", "seq_lens")},
}


@declare(
    {("unscaled_bf16", "unscaled_fp8"): _unscaled_flags, **_QUERIES, **_ROTATION},
    returns=lambda out: out,
    labels=_LABELS,
)
def prepare_queries(
    q: Tensor,
    weights: Tensor | None,
    positions: Tensor,
    rotation: Rotation,
    *,
    format: str = "fp8",
    tokens_per_key: int = 1,
    weight_scale: float | None = None,
    power_of_two_scales: bool = False,
    q_indptr: Tensor | None = None,
    q_norm: Norm | None = None,
    out: PreparedQueries | None = None,
) -> PreparedQueries:
    """Rotates and quantises queries and scales their weights, in one launch.

        q = quantise(hadamard(rope(q_norm(q))));  weights = weights * weight_scale * an FP8 query's scale
        seq_lens = (positions + 1) // tokens_per_key

    Args:
        q: float32, float16 or bfloat16 [T, H, D]. D is 128, or in an unscaled format also 256.
        weights: float32, float16 or bfloat16 [T, H]. None means ones.
        positions: int32 or int64 [T]. A row whose position is -1 is padding, and gets a length of 0.
        format: "fp8" or "fp4", with the scales of `store_keys`; "unscaled_bf16" or "unscaled_fp8" for a cache
            without scales. The last saturates at 448.
        tokens_per_key: a power of two up to 128, such as 4 for keys from a compressor.
        weight_scale: (D * H)^-0.5 by default.
        power_of_two_scales: rounds each FP8 scale up to a power of two.
        q_indptr: as in `index_topk`. Rows of no request are padding too, whatever their positions.
        q_norm: an RMSNorm of each head.
        out: contiguous tensors, to receive the result.
    """


@declare({**_ROTATION, **_KEYS}, labels=_LABELS)
def prepare_keys(
    cache: Tensor,
    keys: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    norm: Norm,
    rotation: Rotation,
    *,
    compressor: Compressor | None = None,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    slots: Tensor | None = None,
    power_of_two_scales: bool = False,
    layout: str = "plain",
    tokens_per_key: int | None = None,
    pooling: str | None = None,
) -> None:
    """Stores quantise(hadamard(rope(norm(key)))) at each row's position in its request, in one launch.

    With a compressor, key i is stored by the row at position 4i + 3, and has RoPE at position 4i. It pools the first
    halves of tokens 4i - 4 .. 4i - 1 and the second halves of tokens 4i .. 4i + 3, by a softmax of their gates plus
    position_bias, for each channel. A request's rows must then have consecutive positions, which go on from those of
    its last call or start again up to n - 7 tokens before the furthest that it has reached. A request whose first
    keys are cached starts four tokens before their end, and names that end in `prefix_lens`. Anything else is an error.

    With `pooling` the compressor pools only a key's own r = `tokens_per_key` tokens, from 4 to 128. Its state is
    [lines, n, a token's values] for any n from r, and a request may go back n - r tokens.

    Args:
        cache, block_table, q_indptr, table_rows, layout: as in `index_topk`.
        keys: float32, float16 or bfloat16 [T, D], where D is the cache's; for V4's compressor [T, 512], 256 values and
            then their gates.
        positions: int32 or int64 [T]. A row whose position is -1 is padding, and stores nothing.
        slots: int32 or int64 [T], in place of the table and without a compressor. A slot of -1 stores nothing.
        power_of_two_scales: rounds each FP8 scale up to a power of two.
        tokens_per_key: by default 4 with a compressor, and otherwise 1. A key is stored by the row of its last token,
            and has the RoPE of its first.
        pooling: "gated" is GLM-5.3-Flash's: keys are [T, 256], values and then gates, position_bias is [r, 128], and
            the norm is that of each token. "mean" is Qwen's: keys are [T, D], and the norm is that of their mean.
    """


def _tokens_per_key(compressor: Compressor | None, tokens_per_key: int | None) -> int:
    if tokens_per_key is not None:
        return tokens_per_key
    return 1 if compressor is None else COMPRESSION_RATIO


@declare(
    {"format": format_of, **_QUERIES, **_ROTATION, **_KEYS, "tokens_per_key": _tokens_per_key},
    returns=lambda out: out,
    labels=_LABELS,
)
def prepare_step(
    q: Tensor,
    weights: Tensor | None,
    cache: Tensor,
    keys: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    norm: Norm,
    rotation: Rotation,
    *,
    compressor: Compressor | None = None,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    slots: Tensor | None = None,
    weight_scale: float | None = None,
    power_of_two_scales: bool = False,
    layout: str = "plain",
    tokens_per_key: int | None = None,
    pooling: str | None = None,
    q_norm: Norm | None = None,
    out: PreparedQueries | None = None,
) -> PreparedQueries:
    """`prepare_keys` and `prepare_queries` in one launch, with the same bytes. `q` and `keys` have one dtype.

    The queries get the format of the cache, and lengths that count its keys. With `pooling` they count tokens, as
    `index_topk_pooled` takes them.
    """


def _token_caches(call: str, cache: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor | None]:
    if not isinstance(cache, tuple):
        return cache, None
    if as_pair(call, "cache", cache, "ckv_cache, kpe_cache")[1] is None:
        check_tensors(call, ("kpe_cache",), cache[1:])
    return cache


def _rms_norm_fields(call: str, norm: Norm | None) -> tuple[Tensor | None, float]:
    if norm is None:
        return None, 0.0
    weight, bias, eps, unit_offset = _group(call, "norm", norm, Norm)
    if weight is None:  # the library would take it for no norm
        check_tensors(call, ("norm.weight",), (weight,))
    if bias is not None:
        raise ValueError(f"{call}: norm.bias is given, expected none since the norm is an RMSNorm")
    if unit_offset:
        raise ValueError(f"{call}: norm.unit_offset is set, expected that only in an indexer's norm")
    return weight, eps


RMS_NORM: Derived = {("norm_weight", "eps"): _rms_norm_fields}


@declare(
    {("cache", "kpe_cache"): _token_caches, **RMS_NORM},
    results={"out": lambda q_pe: q_pe.new_empty(*rows_and_heads(q_pe, 3), ROPE_DIM)},
    labels=NORM_LABELS,
)
def prepare_mla(
    q_pe: Tensor,
    cache: Tensor | tuple[Tensor, Tensor],
    ckv: Tensor,
    kpe: Tensor | None,
    positions: Tensor,
    block_table: Tensor | None,
    norm: Norm | None,
    table: Tensor,
    *,
    interleaved: bool,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    slots: Tensor | None = None,
    power_of_two_scales: bool = False,
    format: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Stores each row's token, norm(ckv) and rope(kpe), and returns rope(q_pe), in one launch.

    Args:
        q_pe: float32, float16 or bfloat16 [T, H, 64].
        cache: packed as `new_mla_cache` makes it; or float16 or bfloat16 [pages, page_size, 576 or 512]; or a pair of
            those with 512 and 64 values.
        ckv, kpe: [T, 512] and [T, 64], in the dtype of q_pe. For tokens of 512 values, such as DeepSeek-V4's, kpe is
            None and RoPE turns the last 64 values of norm(ckv).
        positions, block_table, q_indptr, table_rows, slots: as in `prepare_keys`.
        norm: an RMSNorm, or None for tokens that are normalised already.
        table: as in `Rotation`.
        interleaved: whether RoPE's pairs are neighbours, and not 32 apart.
        power_of_two_scales, format: as in `store_mla_tokens`.
        out: receives the result, and may be q_pe itself.
    """


@declare(results={"out": lambda weights: weights.new_empty(*weights.shape[:2], 1, dtype=torch.float32)})
def scale_weights(weights: Tensor, weight_scale: float, q_scales: Tensor) -> Tensor:
    """Returns weights [T, H] * weight_scale * q_scales [T, H, 1], as float32 [T, H, 1]."""
