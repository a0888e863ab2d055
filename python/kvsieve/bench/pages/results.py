"""Merges a run into the committed results, a whole suite at a time."""

from dataclasses import replace

from ..contenders import CONTENDERS
from ..harness.peers import PACKAGES
from ..harness.report import Report, Section
from ..sglang.results import place_of
from . import engine, layout


def _measured(section: Section) -> set[str]:
    return {name for row in section.rows for name in row.values if name in section.contenders}


def _reason_to_leave_out(section: Section, committed: Section | None) -> str | None:
    if section.name not in layout.suites() and not engine.is_shown(section):
        return "no page shows it"
    if place_of(section) and section.num_cases is None:
        return "an engine that it needs is not in the run, or did not get to its end"
    if len(section.rows) != section.num_cases:
        return "the run does not hold all of its cases, so its means would mislead"
    compared = {name for line in layout.COMPARISONS if line.suite == section.name for name in (line.ours, line.peer)}
    if committed and (lost := compared & _measured(committed) - _measured(section)):
        return f"it would lose the figures of {', '.join(sorted(lost))}"
    return None


def _for_readers(section: Section, unused_packages: set[str]) -> Section:
    """Without the texts of exceptions, which name the files of the machine that raised them."""
    rows = [
        replace(row, errors={name: error.partition(":")[0] for name, error in row.errors.items()})
        for row in section.rows
    ]
    machine = {name: fact for name, fact in section.machine.items() if name not in unused_packages}
    return replace(section, rows=rows, machine=machine)


def merge(results: Report, run: Report) -> list[str]:
    """Each suite takes the place of the one of its name, with its own machine. Returns a line for each."""
    sections = {section.name: section for section in results.sections}
    measured = {name for section in run.sections for name in _measured(section)}
    used = {package for name in measured & set(CONTENDERS) for package in CONTENDERS[name].peer_modules}
    lines = []
    for section in run.sections:
        if reason := _reason_to_leave_out(section, sections.get(section.name)):
            lines.append(f"left out {section.name}: {reason}")
            continue
        sections[section.name] = _for_readers(section, set() if place_of(section) else set(PACKAGES) - used)
        results.titles |= {name: title for name, title in run.titles.items() if name in section.contenders}
        failures = sum(len(row.errors) for row in section.rows)
        lines.append(f"merged {section.name}" + (f", in which {failures} figures failed" if failures else ""))
    results.sections = [sections[name] for name in layout.suites() if name in sections]
    results.sections += sorted(filter(engine.is_shown, sections.values()), key=engine.order)
    return lines
