"""What the pages keep and show of `kvsieve bench sglang`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from ..harness.report import Report, Row, Section
from ..harness.tables import cell, figure, markdown_table, times
from ..sglang.results import ARGUMENTS, CHECK, CONTENDERS, MEMORY, REPEAT, STEPS, place_of
from ..sglang.setups import OURS, PUBLISHED, STOCK, Setup
from ..sglang.timing import CASES, DECODE_BATCH, DECODE_ONE
from .words import LEVEL, NOTHING, code, text

_OURS, _STOCK = CONTENDERS[OURS], CONTENDERS[STOCK]
_CASE_TITLES = dict(zip(CASES, ("decode, batch 1", "decode, batch 32", "prefill, 32K", "prefill, 128K"), strict=True))
_CACHES = {"fp8": "FP8", "bf16": "bfloat16"}


def is_shown(section: Section) -> bool:
    _, part = place_of(section) or ("", "")
    return part in (STEPS, MEMORY, REPEAT, CHECK)


def order(section: Section) -> tuple[int, str]:
    setup, _ = place_of(section) or ("", "")
    return (PUBLISHED.index(setup) if setup in PUBLISHED else len(PUBLISHED)), section.name


def _parts(results: Report, part: str) -> dict[str, Section]:
    """By setup."""
    return {place[0]: section for section in results.sections if (place := place_of(section)) and place[1] == part}


def _rows(section: Section) -> dict[str, Row]:
    return {row.name: row for row in section.rows}


def _speedup(row: Row) -> float | None:
    return row.ratio(_STOCK, _OURS)


def _slower(section: Section) -> list[Row]:
    return [row for row in section.rows if (speedup := _speedup(row)) and speedup < LEVEL]


def _without_fa3(steps: dict[str, Section]) -> str:
    """Says so where stock was kept from its default for a bfloat16 cache."""
    given = (section.machine.get(ARGUMENTS, "") for name, section in steps.items() if Setup.named(name).cache == "bf16")
    kernels = {match[1] for words in given if (match := re.search(r"\bdsa_decode_backend=(\S+)", words))} - {"fa3"}
    if not kernels:
        return ""
    return (
        "FA3, SGLang's default for decode on a bfloat16 cache, was not timed: "
        f"there stock decodes with {' or '.join(map(code, sorted(kernels)))}."
    )


def _headlines(results: Report) -> str:
    steps = {name: section for name, section in _parts(results, STEPS).items() if name in PUBLISHED}
    if not steps:
        return NOTHING
    lines = []
    for name, section in steps.items():
        setup, rows = Setup.named(name), _rows(section)
        lines.append([_CACHES[setup.cache], str(setup.heads), *(times(_speedup(rows[case])) for case in CASES)])
    machines = (section.machine for section in steps.values())
    where = dict.fromkeys(text(f"SGLang {facts['sglang']} on {facts['device']}") for facts in machines)
    slower, count = sum(len(_slower(section)) for section in steps.values()), len(steps) * len(CASES)
    losses = f"The plug-in is slower in {slower or 'none'} of these {count}."
    table = markdown_table(["cache", "heads", *_CASE_TITLES.values()], lines)
    return f"Measured in {' and '.join(where)}:\n\n{table}\n\n{losses} {_without_fa3(steps)}".rstrip()


def _steps(results: Report) -> str:
    def shown(row: Row) -> str:
        scale = 1 if row.name in (DECODE_ONE, DECODE_BATCH) else 1000
        return f"{figure(row.values[_OURS] / scale)} / {figure(row.values[_STOCK] / scale)} ({times(_speedup(row))})"

    if not (steps := _parts(results, STEPS)):
        return NOTHING
    lines = [[code(name), *(shown(_rows(section)[case]) for case in CASES)] for name, section in steps.items()]
    setups_by_arguments = defaultdict(list)
    for name, section in steps.items():
        if ARGUMENTS in section.machine:
            setups_by_arguments[section.machine[ARGUMENTS]].append(code(name))
    notes = [f"{', '.join(names)} ran with {code(words)}." for words, names in setups_by_arguments.items()]
    table = markdown_table(["setup", *_CASE_TITLES.values()], lines)
    return f"{table}\n\n{' '.join([*notes, _without_fa3(steps)])}".rstrip()


def _pair(row: Row) -> str:
    return f"{cell(row, _OURS) or '-'} / {cell(row, _STOCK) or '-'}"


def _memory(results: Report) -> str:
    if not (peaks := _parts(results, MEMORY)):
        return NOTHING
    kinds = ["allocated", "reserved"]
    lines = [[code(name), *(_pair(_rows(section)[kind]) for kind in kinds)] for name, section in peaks.items()]
    return markdown_table(["setup", *kinds], lines)


def _finding(row: Row | None, contender: str = _OURS) -> str:
    if row is None:
        return ""
    return ("**failed:** " if contender in row.errors else "") + text(row.findings.get(contender, ""))


def _checks(results: Report) -> str:
    lines, columns = [], ["picks", "control", "values"]
    for name, section in _parts(results, CHECK).items():
        rows = _rows(section)
        for kind in dict.fromkeys(row.name.rpartition(" ")[0] for row in section.rows):
            lines.append([code(name), text(kind), *(_finding(rows.get(f"{kind} {what}")) for what in columns)])
    return markdown_table(["setup", "step", *columns], lines, text_columns=5) if lines else NOTHING


def _repeats(results: Report) -> str:
    lines = [
        [code(name), text(row.name), _finding(row), _finding(row, _STOCK)]
        for name, section in _parts(results, REPEAT).items()
        for row in section.rows
    ]
    return markdown_table(["setup", "check", "with the plug-in", "stock"], lines, text_columns=4) if lines else NOTHING


def losses(results: Report) -> Iterator[str]:
    """Items of the list of losses."""
    for name, section in _parts(results, STEPS).items():
        if slower := [f"{code(row.name)} {times(_speedup(row))}" for row in _slower(section)]:
            yield f"- SGLang as {code(name)}, against stock: {', '.join(slower)}."
    for name, section in _parts(results, MEMORY).items():
        growths = {row.name: round(row.values[_OURS] - row.values[_STOCK]) for row in section.rows}
        if higher := [f"{growth:,} MiB more {text(kind)}" for kind, growth in growths.items() if growth > 0]:
            yield f"- SGLang as {code(name)}, peak memory against stock's: {', '.join(higher)}."


BLOCKS: dict[str, Callable[[Report], str]] = {
    "engine_headlines": _headlines,
    "engine_steps": _steps,
    "engine_memory": _memory,
    "engine_checks": _checks,
    "engine_repeats": _repeats,
}
