"""Chooses the cases and contenders of a run, and notes those that cannot run here."""

from collections import Counter
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from ..contenders import CONTENDERS
from ..indexer import inputs
from ..layer import inputs as layer
from ..model import measure as model
from ..model.inputs import ModelCase
from ..prepare.case import PrepareCase
from ..prepare.inputs import num_layers
from ..selection.inputs import score_bytes
from . import machine, peers
from .case import KEY_BYTES, PAGE_SIZE, Case
from .contender import Contender
from .report import Report, Section
from .suite import Suite
from .workbench import pages_by_format

# Pairs of a row and a key. Larger cases would take minutes.
_MAX_CPU_KEYS = {
    "prepare": 1 << 19,
    "index": 1 << 19,
    "topk": 1 << 23,
    "minimax": 1 << 23,
    "attention": 1 << 16,
    "sparse": 1 << 18,
    "step": 1 << 19,
    "swap": 1 << 16,
    "model": 1 << 16,
    "merge": 1 << 20,
    "gqa": 1 << 16,
    "layer": 1 << 16,
}


class Job(NamedTuple):
    section: Section
    case: Case
    device: torch.device
    contenders: list[str]


def select_cases(suite: Suite, filters: Sequence[str], quick: bool) -> list[Case]:
    """The cases that match a filter, with the baselines and the normal scores that they are compared with."""
    cases = [case for case in suite.cases() if case.quick or not quick]
    matches = [case for case in cases if any(fnmatchcase(case.name, glob) for glob in filters or ["*"])]
    names = {name for case in matches for name in (case.name, case.shape, case.baseline)}
    return [case for case in cases if case.name in names]


def _input_bytes(case: Case, device: torch.device) -> int:
    if isinstance(case, PrepareCase):
        return 2 * case.moved_bytes * num_layers(case)  # the copy has buffers of its own
    if isinstance(case, ModelCase):
        return case.hidden_bytes
    if case.job == "gqa":
        return 2 * case.num_pages * case.page_bytes * inputs.num_layers(case, device)  # they are drawn in bfloat16
    if case.job == "layer":
        return 3 * case.num_pages * case.page_bytes * layer.num_layers(case, device)  # a peer may have larger tokens
    if pools := pages_by_format(case, device):
        return sum(pages * PAGE_SIZE * KEY_BYTES[format] for format, pages in pools.items())
    return 2 * score_bytes(case)  # beside given scores there may be a table with an entry for each key


def _reason_to_skip(case: Case, device: torch.device) -> str | None:
    if case.job == "model" and (problem := model.problem()):
        return problem
    if device.type == "cpu":
        if case.device_type == "cuda":
            return "GPU only"
        return "too large for a CPU" if case.num_keys > _MAX_CPU_KEYS[case.job] else None
    if _input_bytes(case, device) > torch.cuda.mem_get_info(device)[0] // 2:
        return "more than half of the GPU's free memory"
    return None


def plan(
    selection: Sequence[tuple[Suite, list[Case]]], wanted: Collection[str], device: torch.device
) -> tuple[Report, list[Job]]:
    """Returns an empty report that notes what cannot run here, and the jobs that fill it."""
    names = [name for name in CONTENDERS if name in wanted and any(name in suite.contenders for suite, _ in selection)]
    report = Report({name: CONTENDERS[name].title for name in names})
    modules = [module for module in peers.PACKAGES if any(module in CONTENDERS[name].peer_modules for name in names)]
    facts = machine.describe(device)
    facts |= {module: peers.describe(module) if device.type == "cuda" else "needs a GPU" for module in modules}

    def can_run(contender: Contender, case: Case, device: torch.device) -> bool:
        importable = (device.type == "cuda" and not peers.import_problem(module) for module in contender.peer_modules)
        return case.job in contender.jobs and all(importable)

    jobs = []
    for suite, cases in selection:
        chosen = [name for name in suite.contenders if name in names]
        section = Section(suite.name, suite.title, suite.metric, chosen, rivals=suite.rivals)
        section.machine, section.num_cases = facts, sum(1 for _ in suite.cases())
        report.sections.append(section)
        skipped: Counter[str] = Counter()
        for case in cases:
            where = torch.device("cpu") if case.device_type == "cpu" else device
            contenders = [name for name in section.contenders if can_run(CONTENDERS[name], case, where)]
            reason = _reason_to_skip(case, where) if contenders else "none of the chosen contenders can run"
            if reason:
                skipped[reason] += 1
            else:
                jobs.append(Job(section, case, where, contenders))
        report.notes += [
            f"{suite.name}: {count} of {len(cases)} cases skipped ({why})" for why, count in skipped.items()
        ]
    return report, jobs
