"""The compressor, which pools tokens into keys, and its state."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from kvsieve import Compressor


def compress(tokens: Tensor, position_bias: Tensor | None, ratio: int = 4, width: int = 128) -> Tensor:
    """Returns the pooled float64 keys [N // ratio, width] of a request's first N tokens.

    A token is values and then gates. If each of those is two halves of `width`, the keys overlap. Tokens of only
    `width` values are averaged.
    """
    count = len(tokens) // ratio
    if tokens.shape[1] == width:
        return tokens[: count * ratio].double().view(count, ratio, width).mean(dim=1)
    values, gates = tokens[: count * ratio].double().view(count, ratio, 2, tokens.shape[1] // 2).unbind(dim=2)

    def pooled_by_each_key(windows: Tensor, absent: float) -> Tensor:
        if windows.shape[2] == width:
            return windows
        before = torch.cat([windows.new_full((1, ratio, width), absent), windows[:, :, :width]])
        return torch.cat([before[:count], windows[:, :, width:]], dim=1)

    shares = pooled_by_each_key(gates if position_bias is None else gates + position_bias.double(), -math.inf)
    return (shares.softmax(dim=1) * pooled_by_each_key(values, 0)).sum(dim=1)


class _Ring:
    """A line of the state, with a note at its end.

    With overlap it has the first halves of n tokens and the second halves of n - ratio, and otherwise n - 1 tokens.
    """

    def __init__(self, line: Tensor, ratio: int, width: int) -> None:
        halves = line.unflatten(1, (1 if line.shape[1] == width else 2, -1, width))
        self.lead = ratio if halves.shape[2] == 2 else 0  # the tokens that a key pools before its own
        self._halves = (halves[:, :, 0], halves[:-ratio, :, 1]) if self.lead else (halves[:-1, :, 0],)
        self._note = halves[-1, 0, -1].view(torch.int16)[:6]
        self._ratio = ratio

    def tokens(self, begin: int, end: int) -> Tensor:
        positions = torch.arange(begin, end, device=self._note.device)
        return torch.stack([ring[positions % len(ring)] for ring in self._halves], dim=2).flatten(1)

    def save(self, start: int, tokens: Tensor, cached: int) -> None:
        end = start + len(tokens)
        for half, ring in enumerate(self._halves):
            latest = torch.arange(start, end, device=tokens.device)[-len(ring) :]
            ring[latest % len(ring)] = tokens.unflatten(1, (ring.shape[1], len(self._halves), -1))[
                latest - start, :, half
            ]

        # The note has the end, and the earliest position at which a later call's first key may start.
        last_end, oldest = self._read_note()
        if start == 0 or max(start, cached) // self._ratio * self._ratio - self.lead >= start:
            goes_on = not self.lead and start <= last_end
            oldest = min(start, oldest) if goes_on else start and start + self.lead
        numbers = end, max(oldest, end - len(self._halves[-1]))
        self._note.copy_(torch.tensor([0x3C00 + number // 1024**i % 1024 for number in numbers for i in range(3)]))

    def _read_note(self) -> tuple[int, int]:
        digits = [word - 0x3C00 for word in self._note.tolist()]
        if not all(0 <= digit < 1024 for digit in digits):
            return 0, 0
        end, oldest = (sum(digits[first + i] * 1024**i for i in range(3)) for first in (0, 3))
        return end, oldest


def compress_batch(
    tokens: Tensor,
    positions: Tensor,
    rows: Tensor,
    requests: Tensor,
    table_rows: Tensor | None,
    compressor: "Compressor",
    ratio: int,
    width: int,
    normalise: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the keys that the live `rows` complete, and the row that completes each.

    `normalise` is applied to each token's values before they are pooled.
    """
    state = compressor.state
    lines = table_rows if compressor.state_rows is None else compressor.state_rows
    keys, completing = [tokens.new_empty(0, width, dtype=torch.float64)], [rows[:0]]
    for request in requests[rows].unique().tolist():
        line = request if lines is None else int(lines[request])
        if not 0 <= line < len(state):
            continue
        own, ring = rows[requests[rows] == request], _Ring(state[line], ratio, width)
        start = int(positions[own[0]])
        cached = 0 if compressor.prefix_lens is None else max(int(compressor.prefix_lens[request]), 0)
        # With overlap from the window before the first row's, whose own key is not wanted.
        origin = max(start // ratio * ratio - ring.lead, 0)
        known = torch.cat([ring.tokens(origin, start), tokens[own]]).double()
        if normalise is not None:
            known[:, :width] = normalise(known[:, :width])
        pooled = compress(known, compressor.position_bias, ratio, width)
        last_rows = own[positions[own] % ratio == ratio - 1]
        is_new = positions[last_rows] >= cached
        keys.append(pooled[(start - origin) // ratio :][is_new])
        completing.append(last_rows[is_new])
        ring.save(start, tokens[own], cached)
    return torch.cat(keys), torch.cat(completing)
