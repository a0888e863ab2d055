"""The calls of a case take turns on a GPU. Here a stand-in plays the card, and its clock falls with every replay."""

import weakref
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from bench.inputs import CPU
from kvsieve.bench.harness.contender import POISON
from kvsieve.bench.harness.measure import GraphTimer


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(capturing=None, replayed=[], pools=[], milliseconds=0.0, cached_bytes=0)
    new_pools = count()

    class Graph:
        def capture_begin(self, pool):
            card.capturing, self.launches, self._pool = self, [], next(new_pools) if pool is None else pool
            card.pools.append(self._pool)

        def capture_end(self):
            card.capturing = None

        def pool(self):
            return self._pool

        def replay(self):
            card.replayed.append(self.launches[0][0])
            for _, milliseconds, out in self.launches:
                card.milliseconds += milliseconds * (1 + 0.005 * len(card.replayed))
                out.fill_(1)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = card.milliseconds

        def elapsed_time(self, end):
            return end.time - self.time

    stand_ins = {
        "CUDAGraph": Graph,
        "Event": Event,
        "current_stream": lambda: SimpleNamespace(synchronize=lambda: None),
        "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=8, total_memory=400),
        "memory_reserved": lambda: 300 + card.cached_bytes,
        "memory_allocated": lambda: 300,
        "empty_cache": lambda: setattr(card, "cached_bytes", 0),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return card


def kernel(card, name, milliseconds=1.0):
    out = torch.zeros(1)

    def call(layer):
        if card.capturing:
            card.capturing.launches.append((name, milliseconds, out))
        return out

    return call


def test_calls_take_turns_so_a_falling_clock_flatters_none(card):
    timer = GraphTimer(CPU)
    figures = [timer.enter(kernel(card, name), [None] * 4) for name in "abc"]
    timer.take_turns()
    assert "".join(card.replayed) == "abc" + "abc" + "bca" + "cab" + "abc" + "bca" + "cab" + "abc"
    times = [figure().value for figure in figures]
    assert min(times) > 1000 and max(times) < 1.011 * min(times)  # one after the other they would differ by 7%


def test_a_result_is_poisoned_before_the_turns_and_written_in_them(card):
    timer, call = GraphTimer(CPU), kernel(card, "a")
    figure = timer.enter(call, [None], replays=3)
    assert call(None) == POISON
    timer.take_turns()
    assert figure().result == 1 and len(card.replayed) == 4


def test_what_a_call_owns_lives_until_its_turns_are_over(card):
    timer, call = GraphTimer(CPU), kernel(card, "a")
    alive = weakref.ref(call)
    timer.enter(call, [None])
    del call
    assert alive()
    timer.take_turns()
    assert not alive()


def test_graphs_that_take_turns_share_no_pool_and_later_ones_take_theirs_over_until_the_cache_is_too_full(card):
    timer = GraphTimer(CPU)
    for names, cached_bytes in (("ab", 0), ("abc", 100), ("ab", 101)):
        card.cached_bytes = cached_bytes
        for name in names:
            timer.enter(kernel(card, name), [None])
        timer.take_turns()
    assert card.pools == [0, 1, 0, 1, 2, 3, 4]


def test_a_call_that_fails_in_capture_costs_the_others_nothing(card):
    timer = GraphTimer(CPU)
    figure = timer.enter(kernel(card, "a"), [None])
    with pytest.raises(ZeroDivisionError):
        timer.enter(lambda layer: card.capturing and 1 / 0, [None])
    timer.take_turns()
    assert card.capturing is None and set(card.replayed) == {"a"} and figure().value > 1000
