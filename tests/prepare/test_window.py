"""window_slots lists the last keys that each row sees."""

import re

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import raise_faults
from support.inputs import seeded
from support.prepare_inputs import indices


def test_a_window_has_its_slots_oldest_first_and_then_minus_one(backend):
    table, counts = indices(backend.device, [[5, 2, 9]]), indices(backend.device, [7] * 5)
    positions, q_indptr = indices(backend.device, [0, 2, 9, -1, 3]), indices(backend.device, [0, 4])
    slots = kvsieve.window_slots(positions, table, 4, 4, q_indptr=q_indptr, out_counts=counts)
    assert slots.tolist() == [[20, -1, -1, -1], [20, 21, 22, -1], [10, 11, 36, 37], [-1] * 4, [-1] * 4]
    assert counts.tolist() == [1, 3, 4, 0, 0]


def test_a_row_sees_only_the_keys_that_are_complete(backend):
    positions, table = indices(backend.device, [126, 127, 400]), indices(backend.device, [[3, 1]] * 3)
    assert kvsieve.window_slots(positions, table, 4, 2, tokens_per_key=128).tolist() == [
        [-1] * 4,
        [6, -1, -1, -1],
        [6, 7, 2, -1],
    ]


@pytest.mark.sanitizer
@pytest.mark.parametrize(("window", "page_size", "ratio"), [(128, 64, 1), (1, 1, 1), (131, 6, 2), (8192, 2, 128)])
def test_it_matches_the_reference(backend, window, page_size, ratio):
    generator, width = seeded("cpu"), 9000 // page_size
    table = torch.randint(-1, 5000, (50, width), generator=generator).to(backend.device)
    positions = torch.randint(-1, width * page_size * ratio, (90,), generator=generator).to(backend.device)
    bounds = torch.randint(90, (41,), generator=generator).sort().values.to(backend.device)
    keywords = {"tokens_per_key": ratio, "q_indptr": bounds, "table_rows": torch.arange(52, 12, -1).to(backend.device)}
    got = kvsieve.window_slots(positions, table, window, page_size, **keywords)
    assert torch.equal(got, reference.window_slots(positions, table, window, page_size, **keywords))
    assert (got >= 0).sum() > 50 * window // 4


def test_a_page_whose_slots_would_overflow_gives_minus_one(backend):
    table = indices(backend.device, [[2**25 - 2], [2**25], [2**32]], torch.int64)
    assert kvsieve.window_slots(indices(backend.device, [63] * 3), table, 1, 64).tolist() == [[2**31 - 65], [-1], [-1]]


def test_without_requests_all_rows_are_padding(backend):
    table, positions = torch.empty(0, 2, dtype=torch.int32, device=backend.device), indices(backend.device, [3])
    assert kvsieve.window_slots(positions, table, 2, 4, q_indptr=indices(backend.device, [0])).tolist() == [[-1, -1]]


@pytest.mark.parametrize("position", [8, 2**31 - 1, 2**40])
def test_a_position_past_the_table_raises(backend, position):
    with pytest.raises(ValueError, match=r"row 1: position \d+ is past its line of block_table"):
        kvsieve.window_slots(
            indices(backend.device, [7, position], torch.int64), indices(backend.device, [[0, 1]] * 2), 4, 4
        )
        raise_faults(backend.device)


def test_check_mode_minds_only_the_pages_in_a_window(backend, monkeypatch):
    monkeypatch.setenv("KVSIEVE_CHECK", "1")
    positions, table = indices(backend.device, [7]), indices(backend.device, [[-1, 3]])
    assert kvsieve.window_slots(positions, table, 4, 4).tolist() == [[12, 13, 14, 15]]
    with pytest.raises(ValueError, match="row 0: key 3 has a bad page id"):
        kvsieve.window_slots(positions, table, 5, 4)
    with pytest.raises(ValueError, match="row 0: its entry of table_rows is outside block_table"):
        kvsieve.window_slots(positions, table, 4, 4, table_rows=indices(backend.device, [1]))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"window": 0}, "window is 0, expected 1 to 8192"),
        ({"window": 8193}, "window is 8193, expected 1 to 8192"),
        ({"page_size": 0}, "page_size is 0, expected 1 to"),
        ({"tokens_per_key": 3}, "tokens_per_key is 3, expected a power of two from 1 to 128"),
        ({"out": torch.empty(1, 5, dtype=torch.int32)}, "out has shape [1, 5], expected [1, 4]"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ValueError, match=re.escape(f"window_slots: {message}")):
        kvsieve.window_slots(indices("cpu", [3]), indices("cpu", [[0]]), **{"window": 4, "page_size": 4} | keywords)
