"""From an indexer layer's projections to quantised queries and keys: float64 up to the quantisers of `store_keys`."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvsieve.reference._cache import _capacity, _owners, _to_fp4, _to_fp8
from kvsieve.reference._compressor import compress_batch
from kvsieve.reference._indexer import _pages_of, _UnscaledPages
from kvsieve.reference._scales import LARGEST_E4M3

if TYPE_CHECKING:
    from kvsieve import Compressor, Norm, Rotation

_HEAD_DIM = 128
_ROPE_DIM = 64
_RATIO = 4
_MAX_POSITIONS = 1 << 26
_UNSCALED = {"unscaled_bf16": torch.bfloat16, "unscaled_fp8": torch.float8_e4m3fn}
_V41_SMALLEST_AMAX = 6 * 2.0**-126

_Prepared = tuple[Tensor | tuple[Tensor, Tensor], Tensor, Tensor]


def rope(vectors: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    """Returns the float64 RoPE of vectors [T, ..., 64] at positions [T] that the table holds."""
    angles = table[positions.long()].double().reshape(len(vectors), *[1] * (vectors.ndim - 2), _ROPE_DIM // 2, 2)
    pairs = torch.arange(_ROPE_DIM // 2, device=vectors.device)
    x = 2 * pairs if interleaved else pairs
    y = x + (1 if interleaved else _ROPE_DIM // 2)

    rotated = vectors.to(torch.float64, copy=True)
    turned = torch.complex(rotated[..., x], rotated[..., y]) * torch.complex(*angles.unbind(-1))
    rotated[..., x], rotated[..., y] = turned.real, turned.imag
    return rotated


def rotate(vectors: Tensor, positions: Tensor, rotation: "Rotation") -> Tensor:
    """Returns float64 hadamard(rope(vectors [T, ..., D])) at positions [T] that the table holds."""
    rotated = vectors.to(torch.float64, copy=True)
    turned = slice(-_ROPE_DIM, None) if rotation.last else slice(_ROPE_DIM)
    if rotation.table is not None:
        rotated[..., turned] = rope(rotated[..., turned], positions, rotation.table, rotation.interleaved)
    if not rotation.hadamard:
        return rounded(rotated, rotation.v41_rounding)
    matrix = rotated.new_ones(1, 1)
    while len(matrix) < _HEAD_DIM:
        matrix = torch.kron(rotated.new_tensor([[1, 1], [1, -1]]), matrix)
    return rotated @ matrix / math.sqrt(_HEAD_DIM)


def normalise(keys: Tensor, norm: "Norm") -> Tensor:
    """Returns the float64 LayerNorm of keys [..., D], or their RMSNorm if `norm` has no bias."""
    keys = keys.double()
    if norm.bias is not None:
        keys = keys - keys.mean(dim=-1, keepdim=True)
    gain = norm.weight.double() + (1 if norm.unit_offset else 0)
    keys = keys / (keys.square().mean(dim=-1, keepdim=True) + norm.eps).sqrt() * gain
    return keys if norm.bias is None else keys + norm.bias.double()


def rounded(values: Tensor, to_bfloat16: bool) -> Tensor:
    return values.bfloat16().double() if to_bfloat16 else values


def prepare_queries(
    q: Tensor,
    weights: Tensor | None,
    positions: Tensor,
    rotation: "Rotation",
    *,
    format: str = "fp8",
    tokens_per_key: int = 1,
    weight_scale: float | None = None,
    power_of_two_scales: bool = False,
    q_indptr: Tensor | None = None,
    q_norm: "Norm | None" = None,
) -> _Prepared:
    """Returns the quantised queries, their float64 weights and their lengths. Padding is rotated as at position 0."""
    rows, heads, dim = q.shape
    if q_norm is not None:
        q = rounded(normalise(q, q_norm), rotation.v41_rounding)
    positions = _valid(positions, rotation.table)
    rotated = rotate(q, positions.clamp(min=0), rotation).float().flatten(0, 1)
    scale = (dim * heads) ** -0.5 if weight_scale is None else weight_scale
    weights = (q.new_ones(rows, heads) if weights is None else weights.reshape(rows, heads)).double() * scale
    seq_lens = ((positions + 1) // tokens_per_key).int()

    if format in _UNSCALED:
        return _to_unscaled(rotated, _UNSCALED[format]).unflatten(0, (rows, heads)), weights, seq_lens
    values, scales = _quantise(rotated, format == "fp4", rotation, power_of_two_scales)
    values = values.unflatten(0, (rows, heads))
    if format == "fp4":
        return (values.view(torch.int8), scales.view(torch.int32).view(rows, heads)), weights, seq_lens
    return values.view(torch.float8_e4m3fn), weights * scales.view(torch.float32).view(rows, heads), seq_lens


def prepare_keys(
    cache: Tensor,
    keys: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    norm: "Norm",
    rotation: "Rotation",
    *,
    compressor: "Compressor | None" = None,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    slots: Tensor | None = None,
    power_of_two_scales: bool = False,
    layout: str = "plain",
    tokens_per_key: int | None = None,
    pooling: str | None = None,
) -> None:
    """Stores the keys that the rows complete, and brings the compressor's state up to date."""
    pages, ratio = _pages_of(cache, layout), _ratio(compressor, tokens_per_key)
    positions = _valid(positions, rotation.table)
    if block_table is None:
        assert slots is not None
        requests = torch.arange(len(keys), device=keys.device)
    else:
        requests, lines = _owners(len(keys), q_indptr, table_rows, block_table)
    (rows,) = ((requests >= 0) & (positions >= 0)).nonzero(as_tuple=True)
    if compressor is None:
        rows = rows[(positions[rows] + 1) % ratio == 0]
        keys = keys[rows]
    else:
        of_tokens = (lambda values: normalise(values, norm)) if pooling == "gated" else None
        keys, rows = compress_batch(
            keys, positions, rows, requests, table_rows, compressor, ratio, len(norm.weight), of_tokens
        )
    if pooling != "gated":
        keys = rounded(normalise(keys, norm), rotation.v41_rounding)

    places = positions[rows] // ratio
    if block_table is None:
        assert slots is not None
        slots = slots.flatten().long()[rows]
    else:
        held = (lines[rows] >= 0) & (places < _capacity(pages, block_table))
        keys, places, slots = keys[held], places[held], pages.slots(block_table, lines[rows][held], places[held])
    rotated = rotate(keys, places * ratio, rotation)
    inside = (slots >= 0) & (slots < pages.count * pages.size)
    slots, rotated = slots[inside], rotated[inside].float()
    if isinstance(pages, _UnscaledPages):
        pages.values[slots // pages.size, slots % pages.size] = _to_unscaled(rotated, cache.dtype).view(torch.uint8)
    else:
        pages.write(slots, *_quantise(rotated, pages.is_fp4, rotation, power_of_two_scales))


def prepare_step(
    q: Tensor,
    weights: Tensor | None,
    cache: Tensor,
    keys: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    norm: "Norm",
    rotation: "Rotation",
    *,
    compressor: "Compressor | None" = None,
    q_indptr: Tensor | None = None,
    table_rows: Tensor | None = None,
    slots: Tensor | None = None,
    weight_scale: float | None = None,
    power_of_two_scales: bool = False,
    layout: str = "plain",
    tokens_per_key: int | None = None,
    pooling: str | None = None,
    q_norm: "Norm | None" = None,
) -> _Prepared:
    """`prepare_keys`, and then `prepare_queries` in the cache's format."""
    prepare_keys(
        cache, keys, positions, block_table, norm, rotation, compressor=compressor, q_indptr=q_indptr,
        table_rows=table_rows, slots=slots, power_of_two_scales=power_of_two_scales, layout=layout,
        tokens_per_key=tokens_per_key, pooling=pooling,
    )  # fmt: skip
    return prepare_queries(
        q, weights, positions, rotation, format=_format_of(cache, layout),
        tokens_per_key=1 if pooling else _ratio(compressor, tokens_per_key), weight_scale=weight_scale,
        power_of_two_scales=power_of_two_scales, q_norm=q_norm,
    )  # fmt: skip


def _format_of(cache: Tensor, layout: str) -> str:
    pages = _pages_of(cache, layout)
    if isinstance(pages, _UnscaledPages):
        return next(name for name, dtype in _UNSCALED.items() if dtype == cache.dtype)
    return "fp4" if pages.is_fp4 else "fp8"


def _to_unscaled(vectors: Tensor, dtype: torch.dtype) -> Tensor:
    return (vectors if dtype == torch.bfloat16 else vectors.clamp(-LARGEST_E4M3, LARGEST_E4M3)).to(dtype)


def _valid(positions: Tensor, table: Tensor | None) -> Tensor:
    """The positions, with -1 for each that the table lacks."""
    positions = positions.flatten().long()
    return positions.masked_fill((positions < 0) | (positions >= (_MAX_POSITIONS if table is None else len(table))), -1)


def _ratio(compressor: "Compressor | None", tokens_per_key: int | None) -> int:
    return tokens_per_key or (1 if compressor is None else _RATIO)


def _quantise(vectors: Tensor, is_fp4: bool, rotation: "Rotation", power_of_two_scales: bool) -> tuple[Tensor, Tensor]:
    if not is_fp4:
        return _to_fp8(vectors, power_of_two_scales)
    return _to_fp4(vectors, _V41_SMALLEST_AMAX) if rotation.v41_rounding else _to_fp4(vectors)
