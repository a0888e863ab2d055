"""Shows a report as tables with summaries, in a terminal or as Markdown."""

import sys
from collections.abc import Iterator
from statistics import fmean, geometric_mean
from typing import NamedTuple

from .report import Report, Row, Section, is_ours


class Grid(NamedTuple):
    title: str
    header: list[str]
    lines: list[list[str]]


def figure(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _optional(value: float | None) -> str:
    return "" if value is None else figure(value)


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{figure(ratio)}x"


def cell(row: Row, contender: str) -> str:
    return figure(row.values[contender]) if contender in row.values else "failed" if contender in row.errors else ""


def _deviation(row: Row, contender: str) -> str:
    return f"{row.deviations[contender]:.3%}" if contender in row.deviations else ""


def _header(section: Section, contender: str) -> str:
    """Our contenders go by a shorter name, unless that is another column's."""
    short = contender.removeprefix("kvsieve-")
    return contender if short in (*section.columns, "case", "target") else short


def _case_grid(section: Section) -> Grid:
    rows, subject = section.rows, section.subject
    with_subjects = [(row, section.subject_of(row)) for row in rows]
    columns = {"case": [row.name for row in rows]}
    columns |= {_header(section, name): [cell(row, name) for row in rows] for name in section.columns}
    columns["target"] = [_optional(row.target) for row in rows]
    columns["TFLOP/s"] = [_optional(row.teraflops(ours)) for row, ours in with_subjects]
    columns["/ floor"] = [times(row.ratio(subject, "floor")) for row in rows]
    columns["/ baseline"] = [times(section.slowdown(row, ours)) if row.baseline else "" for row, ours in with_subjects]
    columns["work"] = [times(row.growth) for row in rows]
    for rival in [name for name in section.rivals if name in section.columns][:1]:
        columns[f"vs {rival}"] = [times(row.ratio(rival, subject)) for row in rows]
    for name in (subject, *section.rivals):
        columns[f"{_header(section, name)} error"] = [_deviation(row, name) for row in rows]
    columns = {header: cells for header, cells in columns.items() if any(cells)}
    lines = [list(line) for line in zip(*columns.values(), strict=True)]
    return Grid(f"{section.title} ({section.unit})", list(columns), lines)


def _pattern_grid(section: Section, contender: str) -> Grid:
    slowdowns = section.slowdowns(contender)
    cells = {(row.pattern, row.shape): cell(row, contender) for row in section.rows}
    cells |= {key: f"{cells[key]} ({times(slowdown)})" for key, slowdown in slowdowns.items()}
    patterns, shapes = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    lines = [[pattern, *(cells.get((pattern, shape), "") for shape in shapes)] for pattern in patterns]
    return Grid(f"{section.title}: {contender} ({section.unit})", ["pattern", *shapes], lines)


def _spread(ratios: dict[str, float | None], *, higher_is_worse: bool) -> str:
    """The geometric mean of the cases' ratios, and the worst of them."""
    known = {name: ratio for name, ratio in ratios.items() if ratio}
    if not known:
        return ""
    worst = (max if higher_is_worse else min)(known, key=known.__getitem__)
    return f"{times(geometric_mean(known.values()))} (worst {times(known[worst])}, {worst})"


def _summary(section: Section, name: str) -> dict[str, str]:
    rows = [row for row in section.rows if name in row.values]
    cells = {"contender": name, "cases": str(len(rows))}
    if not rows:
        return cells
    if section.has_patterns:
        ratios = {row.name: section.slowdown(row, name) for row in rows if row.name != row.shape}
        return cells | {"/ normal": _spread(ratios, higher_is_worse=True)}
    cells["mean"] = figure(fmean(row.values[name] for row in rows))
    if name != "floor":
        cells["/ floor"] = _spread({row.name: row.ratio(name, "floor") for row in rows}, higher_is_worse=True)
    if is_ours(name) and name not in section.rivals:
        for rival in section.rivals:
            cells[f"vs {rival}"] = _spread({row.name: row.ratio(rival, name) for row in rows}, higher_is_worse=False)
    return cells


def _summary_grid(section: Section) -> Grid:
    summaries = [_summary(section, name) for name in section.columns]
    header = list(dict.fromkeys(key for summary in summaries for key, text in summary.items() if text))
    lines = [[summary.get(key, "") for key in header] for summary in summaries]
    return Grid(f"Summary of {section.name} (ratios are geometric means)", header, lines)


def _blocks(report: Report) -> Iterator[Grid | dict[str, str]]:
    """The tables, and before them the facts of the machine, again wherever it changes."""
    machine = None
    for section in report.sections:
        if section.machine != machine:
            yield (machine := section.machine)
        if not section.columns:
            continue
        if section.has_patterns:
            yield from (_pattern_grid(section, contender) for contender in section.columns)
        else:
            yield _case_grid(section)
        if section.metric == "time" and len(section.rows) > 1:
            yield _summary_grid(section)


def _notes(report: Report) -> list[str]:
    cut_short = [f"The run was cut short at {report.stopped_at}."] if report.stopped_at else []
    return [*report.notes, *(line for _, line in report.failures()), *cut_short]


def print_title(title: str) -> None:
    print(f"\n\033[1m{title}\033[0m" if sys.stdout.isatty() else f"\n{title}")


def print_facts(facts: dict[str, str]) -> None:
    for name, fact in facts.items():
        print(f"{name:{max(map(len, facts))}}  {fact}", flush=True)


def print_grid(grid: Grid) -> None:
    widths = [max(map(len, column)) for column in zip(grid.header, *grid.lines, strict=True)]
    print_title(grid.title)
    for first, *others in (grid.header, ["-" * width for width in widths], *grid.lines):
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip())


def print_report(report: Report) -> None:
    for block in _blocks(report):
        if isinstance(block, Grid):
            print_grid(block)
        else:
            print_facts(block)
    if notes := _notes(report):
        print("", *notes, sep="\n")


def markdown_table(header: list[str], lines: list[list[str]], text_columns: int = 1) -> str:
    rule = ["---" if index < text_columns else "---:" for index in range(len(header))]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))


def markdown(report: Report) -> str:
    blocks = []
    for block in _blocks(report):
        if isinstance(block, Grid):
            blocks += [f"**{block.title}**", markdown_table(block.header, block.lines)]
        else:
            blocks.append("\n".join(f"- {name}: {fact}" for name, fact in block.items()))
    if notes := _notes(report):
        blocks.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(blocks) + "\n"
