"""Seeded runs of many steps: every slot holds its token, and the state is the reference's, whatever the values."""

import random

import pytest
import torch

from kvsieve import reference
from support.inputs import MAX_K, log_uniform, seeded, seeds
from support.swap_inputs import Twins, assert_same_memory, make_tiers, padded, random_cache

MAX_BUFFER_SIZE = 16384
BAD_VALUES = (-1, -2, -(2**31), 2**31 - 1, 2**24, 2**32, 2**32 + 1, -(2**63))


class Engine:
    """Requests that come, grow, lose tokens and go. The newest token reaches the host only in the next step."""

    def __init__(self, backend, rng):
        self.rng, self.lines = rng, rng.randint(1, 5)
        self.size = rng.choice([1, 2, 7, 33, 100, 700])
        self.k, self.context = rng.randint(1, self.size), 3 * self.size + 50
        self.format = rng.choice(["v32", "v4", "narrow"]) if self.size < 100 else "narrow"
        page_sizes = (rng.choice([1, 5, 64]), rng.choice([1, 3, 64]))
        tiers = make_tiers(self.lines, self.size, self.context, self.format, page_sizes, rng.random() < 0.5)
        self.twins, self.lengths = Twins(backend, tiers), [0] * self.lines
        # Each line's tokens by position, which are drawn from a pool.
        self.pool = random_cache(self.format, 997, 1, seed=9)
        self.tokens = torch.zeros(self.lines, self.context, dtype=torch.int64)

    def _back_up(self, line, positions):
        slots = self.twins.expected.host_slots(line, positions)
        self.twins.copy_to_both("host_cache", self.pool, slots, self.tokens[line, positions])

    def _store(self, line, positions):
        slots = self.twins.expected.buffer_slots[line, positions.clamp(max=self.size)]
        self.twins.copy_to_both("cache", self.pool, slots, self.tokens[line, positions])

    def _admit(self, line):
        length = self.rng.choice([0, max(self.size - 3, 0), self.rng.randrange(3 * self.size)])
        resident = self.rng.choice([0, min(length, self.size)])
        self.tokens[line] = torch.randint(997, (self.context,), generator=seeded("cpu", self.rng.getrandbits(32)))
        self._back_up(line, torch.arange(length))
        self._store(line, torch.arange(resident))
        self.twins.reset([line], resident)
        self.lengths[line] = length

    def _advance(self, line):
        if self.lengths[line] == 0 or self.rng.random() < 0.06:
            self._admit(line)
        else:
            self._back_up(line, torch.tensor([self.lengths[line] - 1]))
            if self.rng.random() < 0.15:
                self.lengths[line] = max(self.lengths[line] - self.rng.randint(1, 5), 0)
        self.tokens[line, self.lengths[line]] = self.rng.randrange(997)
        self._store(line, torch.tensor([self.lengths[line]]))
        self.lengths[line] += 1

    def _picks(self, length):
        """Recent tokens are likelier, so that there are hits."""
        count = self.rng.choice([self.k, self.rng.randint(0, self.k)])
        reach = min(length, self.rng.choice([self.k, 2 * self.size, length]))
        if self.rng.random() < 0.5:
            return sorted(self.rng.sample(range(length - reach, length), min(count, reach)))
        return [self.rng.choice([-1, length - 1 - self.rng.randrange(reach)]) for _ in range(count)]

    def step(self, what):
        lines = self.rng.sample(range(self.lines), self.rng.randint(1, self.lines))
        for line in lines:
            self._advance(line)
        lengths = [self.lengths[line] for line in lines]
        picks = padded([self._picks(length) for length in lengths], self.k)
        slots, _ = self.twins.step(picks, lengths, what, table_rows=lines)

        assert torch.equal(slots >= 0, picks >= 0), what
        read, wanted = (random_cache(self.format, picks.numel(), 1) for _ in range(2))
        places = torch.arange(picks.numel()).view_as(picks).where(picks >= 0, -1)
        reference.copy_mla_tokens(read, self.twins.expected.cache, places, slots)
        reference.copy_mla_tokens(wanted, self.pool, places, self.tokens[lines].gather(1, picks.clamp(min=0)))
        assert_same_memory(read, wanted, f"{what}: the picked tokens")


@pytest.mark.parametrize("seed", seeds(12, 16))
def test_every_slot_holds_its_token_over_many_steps(backend, seed):
    engine = Engine(backend, random.Random(seed))
    for step in range(40):
        engine.step(f"step {step}")


def spoil(tensor, rng, likely):
    """Overwrites a few elements with bad values, or with values below `likely`, which repeat the good ones."""
    limits, flat = torch.iinfo(tensor.dtype), tensor.view(-1)
    for _ in range(rng.choice([0, 1, len(flat) // 4])):
        value = rng.choice([rng.choice(BAD_VALUES), likely, rng.randrange(likely)])
        flat[rng.randrange(len(flat))] = min(max(value, limits.min), limits.max)
    return tensor


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.sanitizer if seed < 3 else ()) for seed in range(16)]
)
def test_bad_values_give_the_same_result_everywhere(backend, seed):
    rng, generator = random.Random(seed), seeded("cpu", seed)
    size = log_uniform(rng, 1500) + 1
    k, context = rng.randint(1, size), 2 * size
    tiers = make_tiers(4, size, context, slot_table=seed % 2 == 0, seed=seed)
    spoil(tiers.host_table, rng, tiers.host_table.numel())
    # Entries that shared a slot would race for its bytes.
    is_lost = torch.rand(tiers.buffer_slots.shape, generator=generator) < 0.1
    tiers.buffer_slots[is_lost] = rng.choice([-1, 2**31 - 1, tiers.cache.shape[0] * tiers.cache.shape[1]])
    for step in range(6):
        spoil(tiers.held, rng, context)
        spoil(tiers.order, rng, size)
        tiers.fill_held_entries()
        Twins(backend, tiers).step(
            spoil(torch.randint(context, (6, k), generator=generator), rng, context),
            spoil(torch.randint(context + 20, (6,), generator=generator), rng, context),
            f"step {step}",
            table_rows=spoil(torch.randint(4, (6,), generator=generator), rng, 4),
            num_rows=[rng.choice([6, 6, 6, 4, 2**40, -1])],
        )


@pytest.mark.parametrize(
    ("rows", "k", "size"),
    [
        (1, 1, MAX_BUFFER_SIZE),
        (2, 513, 513),
        (3, 2048, 4096),
        (1, 2051, 6145),
        (1, MAX_K, MAX_K),
        pytest.param(2, MAX_K, MAX_BUFFER_SIZE, marks=pytest.mark.sanitizer),
        (600, 3, 5),
        pytest.param(80, 2048, 2048, marks=pytest.mark.gpu),
    ],
)
def test_sizes_up_to_the_limits(backend, rows, k, size):
    context, generator = size + 2 * k, seeded("cpu")
    twins = Twins(backend, make_tiers(rows, size, context))
    twins.reset(list(range(rows)), resident=size)
    lines = torch.randperm(rows, generator=generator)
    lines[-1] = lines[rows // 10]  # with many rows, a line of one far before
    for step, length in enumerate([size, context, context, context]):
        picks = torch.rand(rows, length, generator=generator).topk(k).indices
        twins.step(picks, [length] * rows, f"step {step}", table_rows=lines)


@pytest.mark.parametrize("stride", [0, 1, 1024, 4181, 8923])
def test_evenly_spaced_picks_in_a_long_request(backend, stride):
    """They are what crowds a hash table."""
    tiers = make_tiers(size=2048, context=4096, page_sizes=(4, 4096))
    tiers.host_table = tiers.host_table.expand(1, 4096)
    twins, picks = Twins(backend, tiers), torch.arange(1800)[None] * stride
    assert (twins.step(picks[:, ::2], [2**24])[1] >= 0).sum() == (900 if stride else 1)
    assert (twins.step(picks, [2**24])[1] >= 0).sum() == (900 if stride else 0)
