"""The main job on one real batch, checked in full against the reference and timed beside the floor."""

import torch

from kvsieve import reference

from . import machine
from .case import Case
from .check import TOLERANCE, Checker
from .contenders import CONTENDERS
from .runner import Bench, side_stream
from .tables import figure


def demo(case: Case, device: torch.device) -> dict[str, str]:
    """Returns the facts to print. Raises WrongResultError if the picks are wrong."""
    with side_stream(device):
        bench = Bench([case], device)
        batch = bench.batch(case)
        floor = bench.measure("time", CONTENDERS["floor"].prepare(batch)[""], batch).value
        time, slots = bench.measure("time", CONTENDERS["kvsieve"].prepare(batch)[""], batch)

        arguments = (batch.q, batch.layers[-1], batch.weights, batch.seq_lens, batch.table)
        checker = Checker(batch)
        checker.exact_picks(slots)
        checker.near_picks(slots, reference.index_scores(*arguments))
        picks = slots[slots >= 0]
        same = int(torch.isin(picks, reference.index_topk(*arguments, case.k)).sum())

    facts = machine.describe(device)
    others = "" if same == len(picks) else f"; the rest are near ties, within {TOLERANCE:.1%} of the largest score"
    read_bytes = case.num_scored_pages * case.page_bytes
    return {
        "device": f"{facts['device']}, {facts['back end']} back end",
        "batch": f"{case.name}: {case.num_keys:,} keys in rows of {min(case.seq_lens):,} to {batch.longest:,}",
        "job": f"the best {case.k:,} keys of each row, scored with {case.heads} heads from an FP8 cache",
        "check": f"passed: {same:,} of {len(picks):,} picks are those of the float64 reference{others}",
        "index_topk": f"{figure(time)} us, {figure(time / floor)}x the floor",
        "read floor": f"{figure(floor)} us to read the same {figure(read_bytes / 1e6)} MB and compute nothing",
    }
