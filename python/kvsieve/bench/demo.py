"""A whole sparse-attention step, checked against the reference: on one real batch, and as the context grows."""

from typing import NamedTuple

import torch
from torch import Tensor

import kvsieve
from kvsieve import reference

from .attention.check import AttentionChecker
from .attention.inputs import DTYPE, KEY_DIM
from .attention.suites import attending
from .contenders import CONTENDERS
from .harness import machine
from .harness.case import HEAD_DIM, LATENT_DIM, PAGE_SIZE, Case
from .harness.contender import Result
from .harness.shapes import K, uniform
from .harness.tables import Grid, figure
from .harness.workbench import Bench, side_stream
from .indexer.check import TOLERANCE, Checker, require
from .indexer.inputs import Batch
from .sparse.check import StepChecker
from .sparse.inputs import STEP_HEADS, StepBatch
from .sparse.suites import stepping

_GROWING = {
    "cuda": [uniform(8, length) for length in (4 * K, 16 * K, 64 * K, 128 * K)],
    "cpu": [uniform(1, length) for length in (4 * K, 8 * K, 16 * K, 32 * K)],
}


class _NewTokens:
    """The last token of each row of a batch, which a step stores before it picks."""

    def __init__(self, batch: StepBatch) -> None:
        rows, device = batch.indexer.rows, batch.indexer.device
        generator = torch.Generator(device).manual_seed(3)
        self._batch = batch
        self._slots = batch.indexer.slots(batch.indexer.seq_lens[:, None].long() - 1).flatten().int()
        self._keys = torch.randn(rows, HEAD_DIM, dtype=DTYPE, device=device, generator=generator)
        vectors = torch.randn(rows, KEY_DIM, dtype=DTYPE, device=device, generator=generator)
        self._ckv, self._kpe = vectors[:, :LATENT_DIM], vectors[:, LATENT_DIM:]

    def store(self, layer: Tensor) -> None:
        kvsieve.store_keys(layer, self._keys, self._slots)
        kvsieve.store_mla_tokens(self._batch.tokens[layer], self._ckv, self._kpe, self._slots, power_of_two_scales=True)

    def check(self) -> None:
        """Requires that the reference would change no byte of their pages."""
        layer, pages = self._batch.layers[-1], self._slots // PAGE_SIZE
        rows = torch.arange(len(pages), device=pages.device)
        slots = rows * PAGE_SIZE + self._slots % PAGE_SIZE
        keys, tokens = layer[pages], self._batch.tokens[layer][pages]
        reference.store_keys(keys, self._keys, slots)
        reference.store_mla_tokens(tokens, self._ckv, self._kpe, slots, power_of_two_scales=True)
        require(keys == layer[pages], rows, "has not stored its new key as the reference does")
        require(tokens == self._batch.tokens[layer][pages], rows, "has not stored its new token as the reference does")


class _Step(NamedTuple):
    time: float
    error: float  # of attention's output, as a share of its norm


def _step(bench: Bench, batch: StepBatch) -> _Step:
    new, pick_and_attend = _NewTokens(batch), CONTENDERS["kvsieve-step"].prepare(batch)[""]

    def step(layer: Tensor) -> Result:
        new.store(layer)
        return pick_and_attend(layer)

    time, result = bench.measure("time", step, batch)
    new.check()
    return _Step(time, StepChecker(batch).exact_picks(result))


def _picking_facts(bench: Bench, batch: Batch) -> dict[str, str]:
    """The indexer alone, checked in full and timed beside the floor."""
    case = batch.case
    floor = bench.measure("time", CONTENDERS["floor"].prepare(batch)[""], batch).value
    time, slots = bench.measure("time", CONTENDERS["kvsieve"].prepare(batch)[""], batch)

    arguments = (batch.q, batch.layers[-1], batch.weights, batch.seq_lens, batch.table)
    checker = Checker(batch)
    checker.exact_picks(slots)
    checker.near_picks(slots, reference.index_scores(*arguments))
    picks = slots[slots >= 0]
    same = int(torch.isin(picks, reference.index_topk(*arguments, case.k)).sum())

    others = "" if same == len(picks) else f"; the rest are near ties, within {TOLERANCE:.1%} of the largest score"
    read_bytes = case.num_scored_pages * case.page_bytes
    return {
        "check": f"passed: {same:,} of {len(picks):,} picks are those of the float64 reference{others}",
        "index_topk": f"{figure(time)} us, {figure(time / floor)}x the floor",
        "read floor": f"{figure(floor)} us to read the same {figure(read_bytes / 1e6)} MB and compute nothing",
    }


def _growth_line(bench: Bench, case: Case) -> list[str]:
    sparse = _step(bench, bench.batch(stepping(case))).time
    batch = bench.batch(_dense(case))
    dense, result = bench.measure("time", CONTENDERS["kvsieve-mla"].prepare(batch)[""], batch)
    AttentionChecker(batch).near(result)
    return [case.name, figure(sparse), figure(dense), f"{figure(dense / sparse)}x"]


def _dense(case: Case) -> Case:
    return attending(case, PAGE_SIZE, STEP_HEADS)


def demo(case: Case, device: torch.device) -> tuple[dict[str, str], Grid]:
    """Returns the facts and the table to print. Raises WrongResultError if any result is wrong."""
    growing = _GROWING[device.type]
    with side_stream(device):
        bench = Bench([*map(stepping, (case, *growing)), *map(_dense, growing)], device)
        batch = bench.batch(stepping(case))
        step = _step(bench, batch)
        picking = _picking_facts(bench, batch.indexer)
        lines = [_growth_line(bench, rows) for rows in growing]

    about = machine.describe(device)
    facts = {
        "device": f"{about['device']}, {about['back end']} back end",
        "batch": f"{case.name}: {case.num_keys:,} keys in rows of {min(case.seq_lens):,} to {max(case.seq_lens):,}",
        "job": f"the best {case.k:,} keys of each row, scored with {case.heads} heads from an FP8 cache",
        **picking,
        "whole step": f"{figure(step.time)} us to store a token a row, pick, and attend with {STEP_HEADS} heads on FP8",
        "step check": f"passed: the stored bytes are the reference's, and the output is {step.error:.2%} from float64",
    }
    header = ["rows x keys", "whole step", "dense attention", "dense / step"]
    return facts, Grid("As the context grows, beside mla_attention on a bfloat16 cache (us)", header, lines)
