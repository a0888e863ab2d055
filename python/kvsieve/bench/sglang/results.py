"""Turns the engines' records into a report of the benchmark, and shows it."""

import json
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console

from ..case import NORMAL, Metric
from ..report import Report, Row, Section
from ..tables import Grid, cell, print_facts, print_grid, times
from .setups import OURS, SIDES, STOCK, Job
from .timing import CASES
from .worker import Record

CONTENDERS = {STOCK: "sglang", OURS: "kvsieve-sglang"}
ARGUMENTS = "engine arguments"  # among the facts of a machine

_TITLES = {CONTENDERS[STOCK]: "SGLang as it is", CONTENDERS[OURS]: "SGLang with the plug-in"}
_SHOWN_KERNELS = 16  # of each engine

Run = tuple[Job, Record]


def suite_of(setup_name: str, part: str = "") -> str:
    """The name of the section with a setup's step times, or with another part of its results."""
    return "-".join(filter(None, ("sglang", setup_name, part)))


def _rows(figures: Mapping[str, Mapping[str, float]], names: Sequence[str]) -> list[Row]:
    rows = [Row(name, name, NORMAL, 0, 0) for name in names]
    for row in rows:
        row.values = {CONTENDERS[side]: round(own[row.name], 1) for side, own in figures.items() if row.name in own}
    return rows


def _sections(runs: Sequence[Run], machine: dict[str, str]) -> Iterator[Section]:
    """Those of one setup."""
    name, given = runs[0][0].setup_name, runs[0][0].given_arguments
    if given:
        words = (f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in given.items())
        machine = machine | {ARGUMENTS: " ".join(words)}

    def section(part: str, title: str, metric: Metric, rows: list[Row]) -> Section:
        contenders = [CONTENDERS[OURS], CONTENDERS[STOCK]]
        return Section(
            suite_of(name, part), f"{name}: {title}", metric, contenders, rows, contenders[1:], [], machine, len(rows)
        )

    timed = {job.side: record for job, record in runs if "time" in job.parts}
    for case in CASES:
        kernels = {side: record.cases.get(case, {}).get("kernels", {}) for side, record in timed.items()}
        if longest := dict.fromkeys(kernel for own in kernels.values() for kernel in list(own)[:_SHOWN_KERNELS]):
            yield section(case, f"{case} by kernel, for each layer", "time", _rows(kernels, list(longest)))
    if timed:
        spans = {side: {case: got["us"] for case, got in record.cases.items()} for side, record in timed.items()}
        yield section("", "steps", "time", _rows(spans, CASES))
        peaks = {side: record.memory for side, record in timed.items()}
        yield section("memory", "peak memory", "memory", _rows(peaks, ("allocated", "reserved")))

    failures: dict[str, Row] = {}
    for job, record in runs:
        # Stock promises none of what is checked, so its findings are only notes.
        wrong = {what: words for what, (words, passed) in record.findings.items() if not passed and job.side == OURS}
        for what, words in (record.errors | wrong).items():
            failures.setdefault(what, Row(what, what, NORMAL, 0, 0)).errors[CONTENDERS[job.side]] = words
    if failures:
        yield section("failures", "failures", "time", list(failures.values()))


def report_of(runs: Sequence[Run], machine: dict[str, str]) -> Report:
    report = Report(dict(_TITLES))
    for name in dict.fromkeys(job.setup_name for job, _ in runs):
        report.sections += _sections([run for run in runs if run[0].setup_name == name], machine)
    for job, record in runs:
        report.notes += [
            f"{job.name}, {what}: {words}"
            for what, (words, passed) in record.findings.items()
            if passed or job.side == STOCK
        ]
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


def print_report(console: Console, report: Report) -> None:
    """The profiles come first, so that the figures and the failures end up on the screen."""
    figures = []
    for section in report.sections:
        if section.name.endswith(CASES):
            print_grid(console, Grid(f"{section.title} (us)", ["kernel", *SIDES], [*map(_line, section.rows)]))
        else:
            setup = section.title.partition(":")[0]
            figures += [
                [setup, *_line(row), section.unit, times(row.ratio(CONTENDERS[STOCK], CONTENDERS[OURS]))]
                for row in section.rows
                if row.values
            ]
    console.print("", *report.notes, "", sep="\n", soft_wrap=True)
    if report.sections:
        print_facts(console, {name: fact for name, fact in report.sections[0].machine.items() if name != ARGUMENTS})
    if figures:
        print_grid(console, Grid("Steps and peak memory", ["setup", "figure", *SIDES, "", "stock / kvsieve"], figures))
    for _, line in report.failures():
        console.print(f"FAILED {line.replace('-failures', '', 1)}", style="red", soft_wrap=True)
