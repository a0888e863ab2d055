"""Rows of scores that are hard to select from, for `make_batch(scores=...)`."""

import functools
import math

import torch

from support.inputs import seeded

FLOAT32_MAX = torch.finfo(torch.float32).max
BITS_OF_ONE = 0x3F800000


class Row:
    """What a pattern is made of: n positions of which k are to be picked, and seeded noise."""

    def __init__(self, device, n, k, seed):
        self.n, self.k = n, k
        self.on_device = {"device": device, "generator": seeded(device, seed)}
        self.position = torch.arange(n, device=device)

    def normal(self):
        return torch.randn(self.n, **self.on_device)

    def uniform(self):
        return torch.rand(self.n, **self.on_device)

    def integers(self, low, end):
        return torch.randint(low, end, (self.n,), **self.on_device)

    def bits(self, low, end):
        return self.integers(low, end).int().view(torch.float32)

    def one_of(self, *values):
        return torch.tensor(values, device=self.position.device)[self.integers(0, len(values))]

    def anywhere(self, count):
        """A mask of `count` random positions."""
        return torch.randperm(self.n, **self.on_device) < count

    def runs(self, places, count):
        """A mask of about `count` positions, in one run at a random place in each of `places` equal stretches."""
        stretch, run = -(-self.n // places), -(-count // places)
        starts = torch.randint(max(stretch - run, 1), (places,), **self.on_device)
        offset = self.position % stretch - starts[self.position // stretch]
        return (offset >= 0) & (offset < run)

    def unpickable(self):
        return self.one_of(-math.inf, math.nan, -math.nan)


def clustered(row, places):
    return row.normal() + 20 * row.runs(places, row.k + row.k // 8)


def crowded_beside_spread(row):
    """Half of the picks are spread over a wide range; the rest come from a crowd within a few bits of 1."""
    spread = torch.where(row.anywhere(row.k), 1e6 * row.normal(), -1e3 * row.uniform())
    return torch.where(row.uniform() < 0.5, row.bits(BITS_OF_ONE, BITS_OF_ONE + 1000), spread)


def nested_crowds(row):
    """Each refinement of the crowded bin finds a narrower crowd inside it."""
    return torch.where(row.anywhere(row.k), row.normal() * row.one_of(1e30, 1e15, 1.0, 1e-15), 1e-30 * row.normal())


PATTERNS = {
    "normal": Row.normal,
    # More keys at the threshold than any buffer holds.
    "all_equal": lambda row: row.one_of(1.5),
    "all_zero": lambda row: row.one_of(0.0),
    "last_2_bits": lambda row: row.bits(BITS_OF_ONE, BITS_OF_ONE + 4),
    "last_12_bits": lambda row: row.bits(BITS_OF_ONE, BITS_OF_ONE + 4096),
    "mostly_zero": lambda row: torch.where(row.anywhere(min(row.n // 100, row.k)), row.normal(), 0.0),
    "signed_zeros": lambda row: torch.where(row.anywhere(row.k), row.normal(), row.one_of(0.0, -0.0)),
    "ties_spread_thinly": lambda row: torch.where(row.anywhere(2 * row.k), 9.0, row.normal()),
    "ties_in_20_runs": lambda row: torch.where(row.runs(20, 3 * row.k), 9.0, row.normal()),
    "late_picks_over_ties": lambda row: (row.position >= row.n - row.k // 2).float(),
    "few_values": lambda row: (3 * row.normal()).round(),
    "crowded_beside_spread": crowded_beside_spread,
    "nested_crowds": nested_crowds,
    # Ranges that break a cast to 16 bits, or the arithmetic of bins.
    "above_float16": lambda row: 7e4 + 1e6 * row.uniform(),
    "below_float16": lambda row: 1e-8 * row.normal(),
    "negative": lambda row: -1 - row.normal().abs(),
    "subnormal": lambda row: row.bits(0, 1 << 23) * row.one_of(1.0, -1.0),
    "smallest_subnormals": lambda row: torch.where(row.anywhere(2 * row.k), row.bits(1, 4), -row.bits(0, 3)),
    "any_bits": lambda row: row.bits(-(1 << 31), 1 << 31),
    "whole_range": lambda row: (2 * row.uniform() - 1) * FLOAT32_MAX,
    "outliers": lambda row: torch.where(row.anywhere(40), row.one_of(FLOAT32_MAX, -FLOAT32_MAX, 1e20), row.normal()),
    "heavy_tails": lambda row: (8 * row.normal()).exp(),
    # Infinities and NaN.
    "some_not_finite": lambda row: torch.where(
        row.anywhere(row.k), row.one_of(math.inf, -math.inf, math.nan, -math.nan), row.normal()
    ),
    "many_infinite": lambda row: torch.where(row.anywhere(3 * row.k), math.inf, row.normal()),
    "none_pickable": Row.unpickable,
    "few_pickable": lambda row: torch.where(row.anywhere(row.k // 2 + 1), row.normal(), row.unpickable()),
    "k_pickable": lambda row: torch.where(row.anywhere(row.k), -FLOAT32_MAX, row.unpickable()),
    "k_plus_1_pickable": lambda row: torch.where(row.anywhere(row.k + 1), row.normal(), row.unpickable()),
    "few_pickable_in_2_runs": lambda row: torch.where(row.runs(2, row.k - 2), row.normal(), row.unpickable()),
    # Picks that are not evenly spread.
    "rising": lambda row: row.position.float(),
    "falling": lambda row: -row.position.float(),
    "rising_steps": lambda row: (row.position // 700).float(),
    "noisy_rising": lambda row: row.normal() + row.position * (4 / max(row.n, 1)),
    "noisy_falling": lambda row: row.normal() - row.position * (12 / max(row.n, 1)),
    "first_and_recent": lambda row: row.normal() + 3 * ((row.position < 64) | (row.position >= row.n - 2 * row.k)),
    "sawtooth": lambda row: (row.position % 9973).float(),
    "every_64th": lambda row: row.normal() + 100 * (row.position % 64 == 37),
    **{f"clustered_{places}": functools.partial(clustered, places=places) for places in (1, 5, 20, 40)},
}


def pattern_scores(name, device, n, k, seed=0):
    return PATTERNS[name](Row(device, n, k, seed))
