"""Says whether the plug-in's results are the engine's, but for rounding.

The engine rounds to bfloat16 between the steps of a preparation, and kvsieve does not. So some FP8 values differ by a
step, and keys near a row's threshold change places. The bounds allow for FP8 roundings that are wholly independent.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# E4M3's rounding errs by 2.7% on average. On a query and a key, on both sides, with half of the heads past their ReLU,
# that is a deviation of 0.038 in a score's scale. Scores themselves spread by 0.58 of it.
MOST_MARGIN = 0.25
LEAST_OVERLAP = 0.9
LEAST_SAME_INPUTS_OVERLAP = 0.98  # where both sides score the same queries and keys, some of SGLang's in bfloat16
# Of the worst row. Two such roundings differ by 3.8%: a store has one, and so has the input of the output projection.
MOST_ERRORS = {"index keys": 0.08, "latents": 0.08, "heads": 0.03, "output": 0.08}

_BLOCK_ROWS = 64


class Finding(NamedTuple):
    words: str
    passed: bool


def relative_error(values: Tensor, expected: Tensor) -> float:
    """Of the worst vector, and infinite with any NaN."""
    errors = (values.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-30)
    return float(errors.nan_to_num(math.inf, math.inf).max())


def read_index_keys(cache: Tensor, slots: Tensor) -> Tensor:
    """From uint8 pages [pages, 64 * 132], in float32."""
    values, scales = cache.tensor_split([64 * 128], dim=1)
    place = (slots // 64, slots % 64)
    keys: Tensor = values.unflatten(1, (64, 128))[place].view(torch.float8_e4m3fn).float()
    return keys.mul_(scales.unflatten(1, (64, 4))[place].view(torch.float32))


def read_latents(cache: Tensor, slots: Tensor) -> Tensor:
    """From tokens [slots, 1, 576] of 16 bits or [slots, 1, 656] of bytes, in float32."""
    if cache.element_size() == 2:
        return cache[slots, 0].float()
    values, scales, turned = cache.view(torch.uint8)[slots, 0].tensor_split([512, 528], dim=1)
    latent = values.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, dim=1)
    return torch.cat([latent, turned.view(torch.bfloat16).float()], dim=1)


class Request(NamedTuple):
    """Rows that select from the same keys, with the queries and keys that the engine's own kernels prepared."""

    q: Tensor  # [rows, heads, 128]
    weights: Tensor  # [rows, heads]
    lengths: Tensor  # [rows]
    keys: Tensor  # [keys, 128]
    names: Tensor  # [keys]: what a pick of each looks like


class _Scores:
    def __init__(self, request: Request, rows: slice, k: int) -> None:
        q, weights = request.q[rows].float(), request.weights[rows].float()
        lengths, keys = request.lengths[rows].long(), request.keys
        self.visible = torch.arange(len(keys), device=keys.device) < lengths[:, None]
        scores = (weights[:, None] @ (q @ keys.T).relu_())[:, 0]
        self.counts = lengths.clamp(max=k)
        best = scores.masked_fill(~self.visible, -math.inf).topk(min(k, len(keys))).values
        threshold = best.gather(1, (self.counts[:, None] - 1).clamp(min=0))
        scale = (weights * q.norm(dim=2)).norm(dim=1, keepdim=True) * keys.norm(dim=1) / math.sqrt(keys.shape[1])
        self.leads = (scores - threshold) / scale.clamp(min=1e-30)
        self.sorted_names, self.order = request.names.long().sort()

    def mask(self, picks: Tensor) -> Tensor:
        """Which keys the picks name."""
        picks, num_keys = picks.long(), len(self.order)
        places = torch.searchsorted(self.sorted_names, picks).clamp(max=num_keys - 1)
        positions = self.order[places].where(self.sorted_names[places] == picks, num_keys)
        return self.visible.new_zeros(len(picks), num_keys + 1).scatter_(1, positions, True)[:, :-1]

    def margin(self, picks: Tensor) -> float:
        """How far the worst key lies on the wrong side of its row's threshold. Infinite for a malformed row."""
        picked = self.mask(picks) & self.visible
        if (picked.sum(1) != self.counts).any() or ((picks >= 0).sum(1) != self.counts).any():
            return math.inf
        wrong = torch.where(picked, -self.leads, self.leads).masked_fill(~self.visible, 0)
        return wrong.nan_to_num(math.inf, math.inf).max().item()

    def planted(self, picks: Tensor, names: Tensor) -> Tensor | None:
        """The picks with one that is wrong: the last row's best key gives way to the worst that it left out."""
        picked, leads = self.mask(picks)[-1], self.leads[-1]
        left_out = self.visible[-1] & ~picked
        if not left_out.any():
            return None
        best, worst = leads.masked_fill(~picked, -math.inf).argmax(), leads.masked_fill(~left_out, math.inf).argmin()
        planted = picks.clone()
        planted[-1] = picks[-1].where(picks[-1] != names[best], names[worst].to(picks.dtype))
        return planted


def _distinct(lists: Tensor) -> Tensor:
    ordered = lists.long().sort(dim=1).values
    return ordered.where(ordered.diff(dim=1, prepend=ordered[:, :1] - 1) != 0, -1)


@dataclass
class Tally:
    """What was seen in the layers of one kind of step."""

    rows: int = 0
    picks: int = 0
    shared_picks: int = 0
    margin: float = 0.0
    stock_margin: float = 0.0
    planted_margins: list[float] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    overlaps: dict[str, tuple[int, int]] = field(default_factory=dict)  # of lists without scores: shared, and all

    def add_picks(self, request: Request, ours: Tensor, stock: Tensor) -> None:
        if not len(request.keys):
            return
        for first in range(0, len(ours), _BLOCK_ROWS):
            rows = slice(first, first + _BLOCK_ROWS)
            scores = _Scores(request, rows, ours.shape[1])
            self.picks += int(scores.counts.sum())
            self.shared_picks += int((scores.mask(ours[rows]) & scores.mask(stock[rows])).sum())
            self.margin = max(self.margin, scores.margin(ours[rows]))
            self.stock_margin = max(self.stock_margin, scores.margin(stock[rows]))
        if (planted := scores.planted(ours[rows], request.names)) is not None:
            self.planted_margins.append(scores.margin(planted))

    def add_overlap(self, ours: Tensor, stock: Tensor, name: str = "picks") -> None:
        """Of two lists for each row, in any order and padded with -1. An entry that one of them repeats is lost."""
        merged = torch.cat([_distinct(ours), _distinct(stock)], dim=1).sort(dim=1).values
        shared = int(((merged.diff(dim=1) == 0) & (merged[:, 1:] >= 0)).sum())
        count = int(torch.maximum((ours >= 0).sum(dim=1), (stock >= 0).sum(dim=1)).sum())
        before = self.overlaps.get(name, (0, 0))
        self.overlaps[name] = (before[0] + shared, before[1] + count)

    def add_heads(self, ours: Tensor, stock: Tensor) -> None:
        self.add_values("heads", ours, stock)
        self.rows += len(ours)

    def add_values(self, name: str, ours: Tensor, stock: Tensor) -> None:
        self.errors[name] = max(self.errors.get(name, 0.0), relative_error(ours.flatten(1), stock.flatten(1)))

    def findings(self) -> Iterator[tuple[str, Finding]]:
        if self.picks:
            overlap = self.shared_picks / self.picks
            words = (
                f"{overlap:.3%} of {self.picks:,} are stock's; margin {self.margin:.3f} (stock {self.stock_margin:.3f})"
            )
            yield "picks", Finding(words, overlap >= LEAST_OVERLAP and self.margin <= MOST_MARGIN)
            caught, planted = sum(margin > MOST_MARGIN for margin in self.planted_margins), len(self.planted_margins)
            yield "control", Finding(f"caught {caught} of {planted} planted picks", 0 < caught == planted)
        if self.overlaps:
            shares = {name: (shared / max(count, 1), count) for name, (shared, count) in self.overlaps.items()}
            words = "; ".join(f"{share:.3%} of {count:,} {name} are stock's" for name, (share, count) in shares.items())
            yield "picks", Finding(words, all(share >= LEAST_SAME_INPUTS_OVERLAP for share, _ in shares.values()))
        errors = ", ".join(f"{name} {error:.2%}" for name, error in self.errors.items())
        within = all(error <= MOST_ERRORS[name] for name, error in self.errors.items())
        yield "values", Finding(f"worst of {self.rows:,} rows: {errors}", within and bool(self.errors))
