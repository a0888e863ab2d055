"""What swap_in and its companions promise, case by case. Every step is also compared with the reference."""

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.checks import POISON, assert_same, poisoned
from support.inputs import seeded
from support.swap_inputs import FORMATS, Twins, assert_same_memory, make_tiers, placed, random_cache

LONG = 60  # a length that no buffer here holds


def test_a_token_is_copied_once_and_then_keeps_its_slot(backend):
    twins = Twins(backend, make_tiers())
    first, sources = twins.step([[7, 30, 11]], [LONG])
    assert sources[0].tolist() == twins.expected.host_slots(0, torch.tensor([7, 30, 11])).tolist()
    again, sources = twins.step([[11, 7, 30]], [LONG])
    assert again[0].tolist() == first[0, [2, 0, 1]].tolist() and (sources == -1).all()


def test_the_least_recently_used_entry_is_evicted(backend):
    twins = Twins(backend, make_tiers())
    for position in (10, 11, 12, 13):
        assert twins.misses([position], LONG) == [position]
    assert twins.misses([10], LONG) == []
    assert twins.misses([20, 21], LONG) == [20, 21]
    assert twins.got.held.tolist() == [[10, 20, 21, 13]] and twins.got.order.tolist() == [[3, 0, 1, 2]]


def test_a_hit_is_never_evicted_by_its_own_row_and_ranks_after_the_misses(backend):
    twins = Twins(backend, make_tiers())
    twins.step([[10, 11, 12, 13]], [LONG])
    assert twins.misses([20, 21, 22, 10], LONG) == [20, 21, 22]
    assert twins.got.held.tolist() == [[10, 20, 21, 22]] and twins.got.order.tolist() == [[1, 2, 3, 0]]


def test_empty_entries_are_filled_before_any_is_evicted(backend):
    twins = Twins(backend, make_tiers())
    twins.reset([0], resident=2)
    assert twins.misses([20, 21], LONG) == [20, 21]
    assert twins.got.held.tolist() == [[0, 1, 20, 21]]


def test_repeated_picks_share_a_slot_and_one_copy(backend):
    twins = Twins(backend, make_tiers(size=8))
    twins.step([[5]], [LONG])
    slots, sources = twins.step([[9, 5, -1, 9, 5, LONG - 1, 9, LONG - 1]], [LONG])
    buffer = twins.expected.buffer_slots[0].tolist()
    assert slots[0].tolist() == [buffer[1], buffer[0], -1, buffer[1], buffer[0], buffer[8], buffer[1], buffer[8]]
    assert (sources[0] >= 0).tolist() == [True] + 7 * [False]


@pytest.mark.parametrize(("length", "entry"), [(1, 0), (3, 2), (4, 3), (5, 4), (LONG, 4)])
def test_the_newest_token_has_its_own_entry_and_needs_no_host_page(backend, length, entry):
    tiers = make_tiers()
    tiers.host_table.fill_(-1)
    slots, sources = Twins(backend, tiers).step([[length - 1]], [length])
    assert (slots.item(), sources.item()) == (tiers.buffer_slots[0, entry].item(), -1)


def test_a_request_that_fits_keeps_its_tokens_in_order_and_needs_only_their_slots(backend):
    tiers = make_tiers(size=8)
    tiers.buffer_slots[0, 6:] = -1
    twins = Twins(backend, tiers)
    twins.reset([0], resident=2)
    assert twins.misses([3, 0, 1], 5) == [3]
    slots, sources = twins.step([[0, 1, 2, 3, 4, 5, -1]], [6])
    assert slots[0].tolist() == tiers.buffer_slots[0, :7].tolist()
    assert (sources[0] >= 0).nonzero().tolist() == [[2]]  # 4 was the newest token a step ago
    assert twins.got.order.tolist() == [list(range(8))]


def test_tokens_that_were_taken_back_are_copied_anew(backend):
    twins = Twins(backend, make_tiers())
    twins.step([[10, 28, 29, 30]], [32])
    assert twins.misses([10], 30) == []
    assert twins.misses([10, 28, 29, 30], 32) == [29, 30]


def test_a_line_that_is_reset_forgets_its_last_request(backend):
    twins = Twins(backend, make_tiers(lines=3))
    picks, lengths = [[1, 2, 3]] * 3, [LONG] * 3
    twins.step(picks, lengths)
    twins.reset([-1, 1, 1])
    assert (twins.step(picks, lengths)[1] >= 0).sum(dim=1).tolist() == [0, 3, 0]


@pytest.mark.sanitizer
def test_a_new_state_is_empty_and_a_reset_reaches_every_layer(backend):
    state = kvsieve.new_swap_state(3, 300, num_layers=2, device=backend.device)
    entries = torch.arange(300, device=backend.device)
    assert state.held.shape == (2, 3, 300) and (state.held == -1).all() and (state.order == entries).all()
    for part in state:
        part.fill_(7)
    kvsieve.reset_swap_state(state, torch.tensor([2], device=backend.device), resident=290)
    assert (state.held[:, 2] == entries.where(entries < 290, -1)).all() and (state.order[:, 2] == entries).all()
    kvsieve.reset_swap_state(state.layer(1))
    assert (state.held[1] == -1).all() and (state.held[0, :2] == 7).all() and (state.order[0, :2] == 7).all()


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([LONG, 0, 0], {}),
        ([LONG, 1, 1], {"table_rows": [2, -1, -1]}),
        ([LONG, 1, 1], {"table_rows": [2, 0, 0], "num_rows": [1]}),
        ([LONG, 1, LONG], {"table_rows": [2, 2, 2]}),
    ],
    ids=["no_length", "no_line", "num_rows", "line_of_an_earlier_row"],
)
def test_padded_rows_come_back_empty_and_change_no_state(backend, lengths, options):
    twins = Twins(backend, make_tiers(lines=3))
    twins.step([[20, 21]] * 3, [LONG] * 3)
    slots, _ = twins.step([[0, 5]] * 3, lengths, **options)
    assert (slots[0] >= 0).all() and (slots[1:] == -1).all()
    assert sorted(twins.got.held.tolist()) == [[20, 21, -1, -1], [20, 21, -1, -1], [20, 21, 0, 5]]


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("page_sizes", [(64, 1), (3, 16)], ids=str)
def test_every_byte_of_a_miss_arrives_and_no_other_changes(backend, format, page_sizes):
    twins = Twins(backend, make_tiers(3, 40, 100, format, page_sizes, slot_table=page_sizes[0] == 3))
    for seed in range(2):
        picks = torch.randint(-1, 100, (3, 37), generator=seeded("cpu", seed))
        assert (twins.step(picks, [100, 30, 77])[1] >= 0).any(dim=1).all()


def test_the_reference_knows_where_v4_keeps_its_scales():
    source, cache = (torch.zeros(2, size, 584, dtype=torch.uint8) for size in (2, 4))
    source[1].view(-1)[576:1152], source[1].view(-1)[1160:] = 1, 2
    reference.copy_mla_tokens(cache, source, torch.tensor([2]), torch.tensor([3]))
    assert cache.flatten().tolist() == [0] * 1152 + [1] * 576 + [0] * 592 + [2] * 8 + [0] * (8 + 4 * 584)


def test_ordinary_spellings_are_accepted(backend):
    twins = Twins(backend, make_tiers(lines=4, size=6))
    picks = torch.randint(LONG, (4, 12), generator=seeded("cpu"))
    lengths, lines = torch.full((4, 1), LONG), torch.tensor([3, 9, 0, 9, 2, 9, 1, 9], dtype=torch.int32)
    twins.step(picks[:, ::2], lengths, table_rows=lines[::2], num_rows=torch.tensor(3))
    twins.step(picks.int()[:2, None, :5], lengths.int()[:2, 0])
    twins.step(picks[:1, :3].expand(4, 3), lengths)
    assert twins.step(picks[:0, :3], lengths[:0])[0].shape == (0, 3)

    inputs = (picks[:, 6:].to(backend.device), lengths.to(backend.device))
    expected = twins.expected.swap(picks[:, 6:], lengths, reference.swap_in)
    both = poisoned(backend.device, 4, 13, dtype=torch.int32)
    twins.got.swap(*inputs, out=both[:, :6], out_sources=both[:, 7:])
    assert_same(both[:, :6].cpu(), expected, "columns of one tensor")
    assert (both[:, 6] == POISON).all()
    assert_same(twins.got.swap(*inputs).cpu(), expected, "results that the call allocates")


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", ["bf16", "v32", "v4"])
@pytest.mark.parametrize("to_host", [False, True], ids=["to_device", "to_host"])
def test_tokens_are_copied_either_way_and_bad_pairs_are_skipped(backend, format, to_host):
    expected, source = random_cache(format, 100, 5), random_cache(format, 64, 16, seed=1)
    slots = torch.randperm(100, generator=seeded("cpu"))[:70]
    source_slots = torch.randint(64, (70,), generator=seeded("cpu"), dtype=torch.int32)
    slots[:3], source_slots[3:6] = torch.tensor([-1, 100, 2**32 + 1]), torch.tensor([-1, 64, -9])
    cache, got_source = placed(expected, backend.device, to_host), placed(source, backend.device, not to_host)
    kvsieve.copy_mla_tokens(cache, got_source, slots.to(backend.device), source_slots.to(backend.device))
    if backend.is_gpu:
        torch.cuda.synchronize()
    reference.copy_mla_tokens(expected, source, slots, source_slots)
    assert_same_memory(cache, expected, "cache")


def test_a_second_cache_follows_the_copies_of_the_first(backend):
    """As a separate kpe does, or a layer that shares another's picks."""
    first, second = (make_tiers(2, 8, format=format).to(backend.device) for format in ("f16", "v4"))
    alone = make_tiers(2, 8, format="v4").to(backend.device)
    lengths, sources = torch.tensor([LONG, 7], device=backend.device), poisoned(backend.device, 2, 6, dtype=torch.int32)
    for seed in range(3):
        picks = torch.randint(12, (2, 6), generator=seeded("cpu", seed)).to(backend.device)
        slots = first.swap(picks, lengths, out_sources=sources)
        kvsieve.copy_mla_tokens(second.cache, second.host_cache, slots, sources)
        assert_same(alone.swap(picks, lengths), slots, "slots")
        assert_same_memory(second.cache, alone.cache, "cache")


@pytest.mark.sanitizer
def test_a_remap_keeps_minus_one_and_makes_it_of_whatever_is_no_slot(backend):
    mapping = torch.tensor([5, -1, 0, 2**32 + 3, -7, 9], device=backend.device)
    slots = torch.tensor([5, 0, -1, 2, 1, 3, 4, 6, -2, 2**32], device=backend.device)
    assert kvsieve.remap_slots(slots, mapping).tolist() == [9, 5, -1, 0] + 6 * [-1]
    assert kvsieve.remap_slots(slots, mapping[:0]).tolist() == 10 * [-1]


@pytest.mark.parametrize("shape", [(0,), (3, 0), (1,), (40_000,), (7, 300), (7, 1, 300)], ids=str)
def test_a_remap_takes_any_list_of_slots_and_works_in_place(backend, shape):
    generator = seeded(backend.device)
    mapping = torch.randint(-1, 10**6, (2000,), generator=generator, device=backend.device, dtype=torch.int32)[::2]
    slots = torch.randint(-1, 1000, shape, generator=generator, device=backend.device, dtype=torch.int32)
    expected = reference.remap_slots(slots, mapping)
    assert torch.equal(kvsieve.remap_slots(slots.long().repeat_interleave(2, -1)[..., ::2], mapping), expected)
    assert kvsieve.remap_slots(slots, mapping, out=slots) is slots and torch.equal(slots, expected)
