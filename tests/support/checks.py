"""What a right answer is. Comparisons run on the device and read one flag back, unless they fail."""

import contextlib
import itertools
import math
from typing import NamedTuple

import pytest
import torch

import kvsieve
from kvsieve import reference
from support.inputs import group_scales

POISON = -77777
UNHINTED_ROWS = 16  # the most that run as decode on any table, without max_seq_len
GROUPED_KEYS = 1_200_000  # rows times table keys from which any GPU scores in groups

# The largest error of a score, as a share of the root mean square of the row's weighted sums. Hopper's FP8 tensor
# cores add with fewer bits than float32.
HOPPER_TOLERANCE = 2e-3
FLOAT32_TOLERANCE = 2e-5


class Picks(NamedTuple):
    slots: torch.Tensor
    positions: torch.Tensor | None = None
    scores: torch.Tensor | None = None

    def __repr__(self):
        return f"Picks({list(self.slots.shape)})"

    def as_outputs(self):
        return {"out": self.slots, "out_positions": self.positions, "out_scores": self.scores}

    def rows(self, rows):
        return Picks(*(output if output is None else output[rows] for output in self))

    def poison(self):
        for output in self:
            if output is not None:
                output.fill_(POISON)


def poisoned(device, *shape, dtype=torch.float32):
    return torch.full(shape, POISON, dtype=dtype, device=device)


def poisoned_picks(batch, k, *, positions=True, scores=True):
    shape = (len(batch.q), k)
    return Picks(
        poisoned(batch.device, *shape, dtype=torch.int32),
        poisoned(batch.device, *shape, dtype=torch.int32) if positions and not batch.is_flat else None,
        poisoned(batch.device, *shape) if scores else None,
    )


def run_topk(batch, k, *, positions=True, scores=True, function=kvsieve.index_topk, **keywords):
    """Calls index_topk on poisoned outputs."""
    picks = poisoned_picks(batch, k, positions=positions, scores=scores)
    batch.call(function, k, **picks.as_outputs(), **keywords)
    return picks


def run_scores(batch, width=None, **keywords):
    """Calls index_scores on a poisoned output."""
    out = poisoned(batch.device, len(batch.q), batch.table_keys if width is None else width)
    batch.call(kvsieve.index_scores, max_seq_len=width, out=out, **keywords)
    return out


def expected_picks(batch, k, is_listed=None):
    """Contract points 1 to 3, as a stable sort of the back end's own scores. Flat calls return positions as slots.

    With `is_listed`, a mask [rows, longest length], a row has only those keys.
    """
    slots, lengths = batch.slots(), batch.lengths()
    longest = slots.shape[1]
    if longest == 0:
        padding = torch.full((len(batch.q), k), -1, dtype=torch.int32, device=batch.device)
        return Picks(padding, padding, torch.full_like(padding, -math.inf, dtype=torch.float32))

    if is_listed is not None:
        slots = slots.masked_fill(~is_listed, -1)
        lengths = (is_listed & (torch.arange(longest, device=batch.device) < lengths[:, None])).sum(dim=1)
    scores = run_scores(batch, longest)
    rank = torch.where(scores.isnan(), -math.inf, scores + 0.0)  # adding zero turns -0.0 into 0.0
    rank = rank.masked_fill((lengths <= k)[:, None], 0.0).masked_fill(slots < 0, -math.inf)
    best, positions = (part[:, :k] for part in rank.sort(dim=1, descending=True, stable=True))
    positions = positions.masked_fill(best == -math.inf, longest).sort(dim=1).values
    positions = torch.nn.functional.pad(positions, (0, k - positions.shape[1]), value=longest)
    padding, readable = positions == longest, positions.clamp(max=longest - 1)
    return Picks(
        (readable.int() if batch.is_flat else slots.gather(1, readable)).masked_fill(padding, -1),
        positions.masked_fill(padding, -1).int(),
        scores.gather(1, readable).masked_fill(padding, -math.inf),
    )


def differs(got, expected):
    return (got != expected) & ~(got.isnan() & expected.isnan())


def describe(wrong, got, expected, batch=None):
    """Says where two matrices first differ, and what they hold around there."""
    rows = wrong.any(dim=1).nonzero().flatten()
    row = int(rows[0])
    index = int(wrong[row].int().argmax())
    near = slice(max(index - 2, 0), index + 6)
    length = "" if batch is None else f" (length {int(batch.lengths()[row])})"
    return (
        f"{len(rows)} of {len(wrong)} rows differ: {rows[:12].tolist()}\n"
        f"  row {row}{length} differs in {int(wrong[row].sum())} of {wrong.shape[1]} places, first at index {index}; "
        f"{int((got[row].double() == POISON).sum())} are unwritten\n"
        f"  got      [{near.start}:] {got[row, near].tolist()}\n"
        f"  expected [{near.start}:] {expected[row, near].tolist()}" + ("" if batch is None else f"\n  {batch}")
    )


def assert_same(got, expected, what, batch=None):
    """Matrices are equal, NaN equal to NaN."""
    __tracebackhide__ = True
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (
        f"{what}: got {got.dtype} {list(got.shape)}, expected {expected.dtype} {list(expected.shape)}"
    )
    wrong = differs(got, expected)
    assert not wrong.any(), f"{what}: {describe(wrong, got, expected, batch)}"


def assert_same_bits(got, expected, batch, what="index_scores"):
    """Scores are equal, in the sign of a zero too."""
    __tracebackhide__ = True
    assert_same(got, expected, what, batch)
    signs = [(scores.signbit() & ~scores.isnan()).int() for scores in (got, expected)]
    assert_same(*signs, f"{what}, the signs", batch)


def assert_unwritten(tensor, what):
    __tracebackhide__ = True
    written = (tensor != POISON).nonzero()
    assert len(written) == 0, f"{what}: {len(written)} elements were written, first at {written[0].tolist()}"


def describe_missed_picks(got, expected):
    """Tells a wrong set of picks from a wrong order, in the first row that differs."""
    row = int((got.positions != expected.positions).any(dim=1).int().argmax())
    ours, theirs = got.positions[row], expected.positions[row]
    missing, extra = ~torch.isin(theirs, ours), ~torch.isin(ours, theirs)
    picked_scores = expected.scores[row][theirs >= 0]
    return (
        f"  {int((ours >= 0).sum())} picks, expected {int((theirs >= 0).sum())} "
        f"with scores down to {picked_scores.min().item() if len(picked_scores) else None}\n"
        f"  {int(missing.sum())} missing: {theirs[missing][:6].tolist()}, "
        f"scores {expected.scores[row][missing][:6].tolist()}\n"
        f"  {int(extra.sum())} extra: {ours[extra][:6].tolist()}, "
        f"scores {None if got.scores is None else got.scores[row][extra][:6].tolist()}"
    )


def assert_same_picks(got, expected, batch=None, what="index_topk"):
    """Compares the outputs that `got` has."""
    __tracebackhide__ = True
    what = f"{what}, k={expected.slots.shape[1]}"
    if batch is not None and batch.is_flat:
        got, expected = (picks._replace(positions=picks.slots) for picks in (got, expected))
    if got.positions is not None:
        wrong = got.positions != expected.positions
        assert not wrong.any(), (
            f"{what}, positions: {describe(wrong, got.positions, expected.positions, batch)}\n"
            f"{describe_missed_picks(got, expected)}"
        )
    assert_same(got.slots, expected.slots, f"{what}, slots", batch)
    if got.scores is not None:
        assert_same(got.scores, expected.scores, f"{what}, scores", batch)


def check_picks(backend, batch, k, *, expected=None, what="", **keywords):
    """Runs index_topk with and without each optional output and the workspace, and compares it exactly."""
    __tracebackhide__ = True
    expected = expected_picks(batch, k) if expected is None else expected
    ways = [(True, True, True), (False, False, False)]
    forms = [(batch, {})]
    if backend.is_gpu:
        ways += [(True, False, True), (False, True, False)]
        # A small batch of rows that share keys runs as decode, unless they are said to be long.
        if not batch.is_flat and batch.q_indptr is not None and len(batch.q) > 0:
            wide = batch.widened(GROUPED_KEYS // len(batch.q))
            if wide is not batch or len(batch.q) <= UNHINTED_ROWS:
                forms.append((wide, {"max_seq_len": wide.table_keys}))
    for (form, hint), (positions, scores, use_workspace) in itertools.product(forms, ways):
        workspace = backend.workspace if use_workspace else None
        got = run_topk(form, k, positions=positions, scores=scores, workspace=workspace, **hint | keywords)
        way = f"{what} index_topk(out_positions={positions}, out_scores={scores}, workspace={use_workspace})"
        assert_same_picks(got, expected, form, way.lstrip())
    return expected


def fp4_squares(values, scales):
    """The sum of squares of each group [..., 4], in float64, from an FP4 vector's bytes. A NaN scale counts as 0."""
    squares = torch.tensor([0, 0.25, 1, 2.25, 4, 9, 16, 36] * 2, device=values.device)
    sums = (squares[values.int() % 16] + squares[values.int() // 16]).unflatten(-1, (4, 16)).sum(dim=-1)
    exponents = group_scales(scales.contiguous()).double()
    return sums * (4 ** (exponents - 127)).masked_fill(exponents == 255, 0)


def typical_sums(batch, width):
    """The root mean square of the weighted sums: [rows, 1], or for FP4, whose keys differ in size, [rows, width]."""
    weights = batch.weights.reshape(batch.q.shape[:2])
    if not batch.is_fp4:
        return (batch.q.float().norm(dim=2) * weights.float()).norm(dim=1, keepdim=True)
    q_squares = fp4_squares(batch.q.view(torch.uint8), batch.q_scales.reshape(weights.shape))
    row_squares = (q_squares * weights.double()[:, :, None] ** 2).sum(dim=1)
    slots, inverse = batch.slots()[:, :width].clamp(min=0).unique(return_inverse=True)
    sums = (fp4_squares(*batch.keys_in(slots))[inverse] * row_squares[:, None]).sum(dim=2)
    return torch.nn.functional.pad((sums / 32).sqrt(), (0, width - sums.shape[1]))


def check_own_columns(batch, by_position):
    """Without max_seq_len, index_scores_flat has the same scores, each in the column of its key."""
    __tracebackhide__ = True
    slots = batch.slots().long()
    expected = torch.full((len(slots), len(batch.keys) + 1), -math.inf, device=batch.device)
    expected.scatter_(1, slots.masked_fill(slots < 0, len(batch.keys)), by_position[:, : slots.shape[1]])
    assert_same_bits(run_scores(batch), expected[:, :-1], batch, "index_scores_flat by key")


def check_scores(backend, batch, width=None, what="index_scores"):
    """Compares index_scores on normal keys with the float64 reference: within a tolerance, or the same if not finite.

    The yardstick is the size that a row's sums tend to have. A score itself will not do, as it can cancel to nothing.
    """
    __tracebackhide__ = True
    if batch.is_flat and width is None:
        got = check_scores(backend, batch, int(batch.lengths().max()), what)
        check_own_columns(batch, got)
        return got
    got = run_scores(batch, width)
    expected = batch.call(reference.index_scores, max_seq_len=width)
    tolerance = HOPPER_TOLERANCE if backend.name == "hopper" else FLOAT32_TOLERANCE
    allowed = tolerance * typical_sums(batch, got.shape[1])
    if backend.name == "hopper":
        # It cuts sums short, so the error of a score above the typical size grows with that score.
        allowed = torch.maximum(allowed, tolerance * expected.abs().nan_to_num(0.0, 0.0))
    wrong = differs(got, expected) & ~((got - expected).abs() <= allowed)
    assert not wrong.any(), (
        f"{what}: {describe(wrong, got, expected, batch)}\n"
        f"  allowed error there: {allowed.expand_as(wrong)[wrong][0].item():.3g}"
    )
    return got


def check_batch(backend, batch, k, what=""):
    """Both calls: scores against the reference, picks against the scores."""
    __tracebackhide__ = True
    check_scores(backend, batch, what=f"{what} index_scores".lstrip())
    return check_picks(backend, batch, k, what=what)


def check_forms(backend, batch, k, *, flat=True, what="", **keywords):
    """Contract point 4 for a batch with a q_indptr: as prefill and on flat keys it scores and picks as in decode."""
    __tracebackhide__ = True
    decode = batch.in_form("decode")
    width = int(decode.lengths().max())
    scores, expected = run_scores(decode, width), expected_picks(decode, k)
    assert_same_bits(run_scores(batch, width), scores, batch, f"{what} index_scores against decode".lstrip())
    check_picks(backend, batch, k, expected=expected, what=what, **keywords)
    if flat:
        batch = batch.flat()
        assert_same_bits(run_scores(batch, width), scores, batch, f"{what} index_scores_flat against decode".lstrip())
        check_picks(backend, batch, k, expected=expected._replace(slots=expected.positions), what=what, **keywords)
    return expected


def check_prefill(backend, batch, k, *, flat=True, what=""):
    """The scores against the reference, then check_forms."""
    __tracebackhide__ = True
    check_scores(backend, batch, what=f"{what} index_scores".lstrip())
    return check_forms(backend, batch, k, flat=flat, what=what)


def raise_faults(device):
    """A GPU's faults surface only once its kernels have run. The CPU has raised by now."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    kvsieve.check_errors()


@contextlib.contextmanager
def faults(backend, message):
    with pytest.raises(ValueError, match=message):
        yield
        raise_faults(backend.device)
    raise_faults(backend.device)  # it is raised once


@contextlib.contextmanager
def scratch_of_at_most(num_bytes):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    assert torch.cuda.max_memory_allocated() - before <= num_bytes


def compiled(function, compiler="aot_eager", **keywords):
    torch.compiler.reset()
    return torch.compile(function, backend=compiler, fullgraph=True, **keywords)
