"""From an indexer layer's projections to quantised queries and keys: float64 up to the quantisers of `store_keys`."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvsieve.reference._cache import _capacity, _owners, _Pages, _to_fp4, _to_fp8, store_keys

if TYPE_CHECKING:
    from kvsieve import Compressor, Norm, Rotation

_HEAD_DIM = 128
_ROPE_DIM = 64
_RATIO = 4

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
    """Returns float64 hadamard(rope(vectors [T, ..., 128])) at positions [T] that the table holds."""
    rotated = vectors.to(torch.float64, copy=True)
    turned = slice(-_ROPE_DIM, None) if rotation.last else slice(_ROPE_DIM)
    rotated[..., turned] = rope(rotated[..., turned], positions, rotation.table, rotation.interleaved)
    if not rotation.hadamard:
        return rotated
    matrix = rotated.new_ones(1, 1)
    while len(matrix) < _HEAD_DIM:
        matrix = torch.kron(rotated.new_tensor([[1, 1], [1, -1]]), matrix)
    return rotated @ matrix / math.sqrt(_HEAD_DIM)


def normalise(keys: Tensor, norm: "Norm") -> Tensor:
    """Returns the float64 LayerNorm of keys [N, D], or their RMSNorm if `norm` has no bias."""
    keys = keys.double()
    if norm.bias is not None:
        keys = keys - keys.mean(dim=1, keepdim=True)
    keys = keys / (keys.square().mean(dim=1, keepdim=True) + norm.eps).sqrt() * norm.weight.double()
    return keys if norm.bias is None else keys + norm.bias.double()


def compress(tokens: Tensor, position_bias: Tensor) -> Tensor:
    """Returns the pooled float64 keys [N // 4, 128] of a request's first N tokens, [N, 512]."""
    count = len(tokens) // _RATIO
    values, gates = tokens[: count * _RATIO].double().view(count, _RATIO, 2, 2 * _HEAD_DIM).unbind(dim=2)

    def pooled_by_each_key(windows: Tensor, absent: float) -> Tensor:
        before = torch.cat([windows.new_full((1, _RATIO, _HEAD_DIM), absent), windows[:, :, :_HEAD_DIM]])
        return torch.cat([before[:count], windows[:, :, _HEAD_DIM:]], dim=1)

    shares = pooled_by_each_key(gates + position_bias.double(), -math.inf).softmax(dim=1)
    return (shares * pooled_by_each_key(values, 0)).sum(dim=1)


def prepare_queries(
    q: Tensor,
    weights: Tensor,
    positions: Tensor,
    rotation: "Rotation",
    *,
    format: str = "fp8",
    tokens_per_key: int = 1,
    weight_scale: float | None = None,
    power_of_two_scales: bool = False,
    q_indptr: Tensor | None = None,
) -> _Prepared:
    """Returns the quantised queries, their float64 weights and their lengths. Padding is rotated as at position 0."""
    rows, heads = q.shape[:2]
    positions = _valid(positions, rotation.table)
    rotated = rotate(q, positions.clamp(min=0), rotation).float().flatten(0, 1)
    scale = (_HEAD_DIM * heads) ** -0.5 if weight_scale is None else weight_scale
    weights = weights.reshape(rows, heads).double() * scale
    seq_lens = ((positions + 1) // tokens_per_key).int()

    values, scales = _to_fp4(rotated) if format == "fp4" else _to_fp8(rotated, power_of_two_scales)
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
) -> None:
    """Stores the keys that the rows complete, and brings the compressor's state up to date."""
    pages = _Pages(cache, layout)
    positions = _valid(positions, rotation.table)
    if block_table is None:
        assert slots is not None
        rotated = rotate(normalise(keys, norm), positions.clamp(min=0), rotation)
        slots = slots.flatten().masked_fill(positions < 0, -1)
        return store_keys(cache, rotated, slots, power_of_two_scales=power_of_two_scales, layout=layout)
    requests, lines = _owners(len(keys), q_indptr, table_rows, block_table)
    (rows,) = ((requests >= 0) & (positions >= 0)).nonzero(as_tuple=True)
    if compressor is None:
        keys, ratio = keys[rows], 1
    else:
        (keys, rows), ratio = _compress_batch(keys, positions, rows, requests, table_rows, compressor), _RATIO

    places, lines = positions[rows] // ratio, lines[rows]
    held = (lines >= 0) & (places < _capacity(pages, block_table))
    rotated = rotate(normalise(keys[held], norm), places[held] * ratio, rotation)
    slots = pages.slots(block_table, lines[held], places[held])
    store_keys(cache, rotated, slots, power_of_two_scales=power_of_two_scales, layout=layout)


def prepare_step(
    q: Tensor,
    weights: Tensor,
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
) -> _Prepared:
    """`prepare_keys`, and then `prepare_queries` in the cache's format."""
    prepare_keys(
        cache, keys, positions, block_table, norm, rotation, compressor=compressor, q_indptr=q_indptr,
        table_rows=table_rows, slots=slots, power_of_two_scales=power_of_two_scales, layout=layout,
    )  # fmt: skip
    return prepare_queries(
        q, weights, positions, rotation, format="fp4" if _Pages(cache, layout).is_fp4 else "fp8",
        tokens_per_key=1 if compressor is None else _RATIO, weight_scale=weight_scale,
        power_of_two_scales=power_of_two_scales,
    )  # fmt: skip


def _valid(positions: Tensor, table: Tensor) -> Tensor:
    """The positions, with -1 for each that the table lacks."""
    positions = positions.flatten().long()
    return positions.masked_fill((positions < 0) | (positions >= len(table)), -1)


class _Ring:
    """A line of the compressor's state. It has the first halves of n tokens, the second halves of n - 4, and a note."""

    def __init__(self, line: Tensor) -> None:
        halves = line.unflatten(1, (2, 2, _HEAD_DIM))
        self._halves = halves[:, :, 0], halves[:-_RATIO, :, 1]
        self._note = halves[-1, 0, 1].view(torch.int16)[:6]

    def tokens(self, begin: int, end: int) -> Tensor:
        positions = torch.arange(begin, end, device=self._note.device)
        return torch.stack([ring[positions % len(ring)] for ring in self._halves], dim=2).flatten(1)

    def save(self, start: int, tokens: Tensor, cached: int) -> None:
        end = start + len(tokens)
        for half, ring in enumerate(self._halves):
            latest = torch.arange(start, end, device=tokens.device)[-len(ring) :]
            ring[latest % len(ring)] = tokens.unflatten(1, (2, 2, _HEAD_DIM))[latest - start, :, half]

        # The note has the end, and the earliest position at which a later call's first key may start.
        if start == 0 or cached // _RATIO * _RATIO - _RATIO >= start:
            oldest = start and start + _RATIO
        else:
            oldest = sum(word % 1024 * 1024**i for i, word in enumerate(self._note[3:].tolist()))
        numbers = end, max(oldest, end - len(self._halves[1]))
        self._note.copy_(torch.tensor([0x3C00 + number // 1024**i % 1024 for number in numbers for i in range(3)]))


def _compress_batch(
    tokens: Tensor,
    positions: Tensor,
    rows: Tensor,
    requests: Tensor,
    table_rows: Tensor | None,
    compressor: "Compressor",
) -> tuple[Tensor, Tensor]:
    """Returns the keys that the live `rows` complete, and the row that completes each."""
    state = compressor.state
    lines = table_rows if compressor.state_rows is None else compressor.state_rows
    keys, completing = [tokens.new_empty(0, _HEAD_DIM, dtype=torch.float64)], [rows[:0]]
    for request in requests[rows].unique().tolist():
        line = request if lines is None else int(lines[request])
        if not 0 <= line < len(state):
            continue
        own, ring = rows[requests[rows] == request], _Ring(state[line])
        start = int(positions[own[0]])
        cached = 0 if compressor.prefix_lens is None else max(int(compressor.prefix_lens[request]), 0)
        # From the window before the first row's, whose own key is not wanted.
        origin = max(start // _RATIO - 1, 0) * _RATIO
        pooled = compress(torch.cat([ring.tokens(origin, start), tokens[own]]), compressor.position_bias)
        last_rows = own[positions[own] % _RATIO == _RATIO - 1]
        is_new = positions[last_rows] >= cached
        keys.append(pooled[(start - origin) // _RATIO :][is_new])
        completing.append(last_rows[is_new])
        ring.save(start, tokens[own], cached)
    return torch.cat(keys), torch.cat(completing)
