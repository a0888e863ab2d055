"""Turns the engines' records into a report of the benchmark, and shows it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..harness.case import NORMAL
from ..harness.report import Report, Row, Section
from ..harness.tables import Grid, cell, print_facts, print_grid, times
from . import repeats
from .setups import OURS, SIDES, STOCK, Job
from .timing import CASES
from .worker import Record

CONTENDERS = {STOCK: "sglang", OURS: "kvsieve-sglang"}
ARGUMENTS = "engine arguments"  # among the facts of a machine
# The parts of the results, beside a profile for each case.
STEPS, MEMORY, REPEAT, CHECK = "steps", "memory", "repeat", "check"

_TITLES = {CONTENDERS[STOCK]: "SGLang as it is", CONTENDERS[OURS]: "SGLang with the plug-in"}
_SHOWN_KERNELS = 28

Run = tuple[Job, Record]


def place_of(section: Section) -> tuple[str, str] | None:
    """The setup and the part of its results that a section holds. None for a section of `kvsieve bench`."""
    match section.name.split("/"):
        case ["sglang", setup_name, part]:
            return setup_name, part
    return None


def _row(name: str) -> Row:
    return Row(name, name, NORMAL, 0, 0)


def _figure_rows(figures: Mapping[str, Mapping[str, float]], names: Iterable[str]) -> list[Row]:
    rows = list(map(_row, names))
    for row in rows:
        row.values = {CONTENDERS[side]: round(own[row.name], 1) for side, own in figures.items() if row.name in own}
    return rows


def _finding_rows(runs: Sequence[Run], part: str) -> list[Row]:
    rows: dict[str, Row] = {}
    for job, record in runs:
        for name, (words, passed) in record.findings.items():
            if (name in repeats.FINDINGS) == (part == REPEAT):
                row = rows.setdefault(name, _row(name))
                row.findings[CONTENDERS[job.side]] = words
                if not passed and job.side == OURS:  # stock promises none of what is checked
                    row.errors[CONTENDERS[OURS]] = f"wrong result: {words}"
    return list(rows.values())


def _has_ended(runs: Sequence[Run], step: str, part: str) -> list[str]:
    """The sides that did a part to its end."""
    ended = (job for job, record in runs if step in record.seconds and part not in record.errors)
    return [job.side for job in ended if part in job.parts]


def _sections(runs: Sequence[Run], machine: dict[str, str]) -> Iterator[Section]:
    """Those of one setup. Only one that is whole has a number of cases."""
    name, given = runs[0][0].setup_name, runs[0][0].given_arguments
    if given:
        words = (f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in given.items())
        machine = machine | {ARGUMENTS: " ".join(words)}

    def section(part: str, title: str, rows: list[Row], is_whole: bool) -> Section:
        contenders = [CONTENDERS[OURS], CONTENDERS[STOCK]]
        return Section(
            f"sglang/{name}/{part}", f"{name}: {title}", "memory" if part == MEMORY else "time", contenders, rows,
            contenders[1:], machine, len(rows) if is_whole else None,
        )  # fmt: skip

    if timed := {job.side: record for job, record in runs if "time" in job.parts}:
        is_whole = len(_has_ended(runs, "time", "time")) == len(SIDES)
        spans = {side: {case: got["us"] for case, got in record.cases.items()} for side, record in timed.items()}
        yield section(STEPS, "steps", _figure_rows(spans, CASES), is_whole)
        peaks = {side: record.memory for side, record in timed.items()}
        yield section(MEMORY, "peak memory", _figure_rows(peaks, ("allocated", "reserved")), is_whole)
        for case in CASES:
            kernels = {side: record.cases.get(case, {}).get("kernels", {}) for side, record in timed.items()}
            if rows := _figure_rows(kernels, dict.fromkeys(kernel for own in kernels.values() for kernel in own)):
                rows.sort(key=lambda row: -max(row.values.values()))
                yield section(case, f"{case} by kernel, for each layer", rows, is_whole)

    for part, title in ((REPEAT, "one prompt in several ways"), (CHECK, "layers against stock's")):
        if rows := _finding_rows(runs, part):
            has_raised = any(row.name.endswith("comparison") for row in rows)
            yield section(part, title, rows, OURS in _has_ended(runs, "check", part) and not has_raised)

    failures: dict[str, Row] = {}
    for job, record in runs:
        for what, complaint in record.errors.items():
            failures.setdefault(what, _row(what)).errors[CONTENDERS[job.side]] = complaint
    if failures:
        yield section("failures", "failures", list(failures.values()), False)


def report_of(runs: Sequence[Run], machine: dict[str, str]) -> Report:
    report = Report(dict(_TITLES))
    for name in dict.fromkeys(job.setup_name for job, _ in runs):
        report.sections += _sections([run for run in runs if run[0].setup_name == name], machine)
    return report


def timelines(runs: Sequence[Run]) -> str:
    """Every kernel of each engine's typical decode steps, as lines with tabs."""
    lines = ["engine\tcase\tgraph\tstream\tstart_us\tduration_us\tkernel"]
    for job, record in runs:
        for case, figures in record.cases.items():
            for index, graph in enumerate(figures.get("timeline", ())):
                lines += [
                    f"{job.name}\t{case}\t{index}\t{stream}\t{start:.1f}\t{duration:.1f}\t{kernel}"
                    for kernel, stream, start, duration in graph
                ]
    return "\n".join(lines) + "\n"


def _line(row: Row) -> list[str]:
    return [row.name, *(cell(row, CONTENDERS[side]) for side in SIDES)]


def print_report(report: Report) -> None:
    """The profiles come first, so that the figures and the failures end up on the screen."""
    figures, findings = [], []
    for section in report.sections:
        setup = section.title.partition(":")[0]
        if section.name.endswith(CASES):
            lines = [*map(_line, section.rows[:_SHOWN_KERNELS])]
            print_grid(Grid(f"{section.title} (us)", ["kernel", *SIDES], lines))
            continue
        for row in section.rows:
            found = ((side, row.findings.get(CONTENDERS[side])) for side in SIDES)
            findings += [f"{setup}.{side}, {row.name}: {words}" for side, words in found if words]
            if row.values:
                speedup = times(row.ratio(CONTENDERS[STOCK], CONTENDERS[OURS]))
                figures.append([setup, *_line(row), section.unit, speedup])
    print("", *findings, "", sep="\n")
    if report.sections:
        print_facts({name: fact for name, fact in report.sections[0].machine.items() if name != ARGUMENTS})
    if figures:
        print_grid(Grid("Steps and peak memory", ["setup", "figure", *SIDES, "", "stock / kvsieve"], figures))
    for _, line in report.failures():
        print(f"FAILED {line}")
