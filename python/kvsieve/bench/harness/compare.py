"""Sets a run beside earlier results, and lists the figures of kvsieve that got worse."""

from collections.abc import Iterator

from .report import Report, Row, Section, is_ours
from .tables import Grid, cell, print_grid, print_title, times

_MOST_GROWTH = 1.05


def _pairs(run: Report, earlier: Report) -> Iterator[tuple[Section, Row, Row, str]]:
    """Each of our contenders that both tried on a case, and that has a figure in the earlier results."""
    before = {(section.name, row.name): row for section in earlier.sections for row in section.rows}
    for section in run.sections:
        for row in section.rows:
            if old := before.get((section.name, row.name)):
                for name in section.contenders:
                    if is_ours(name) and name in old.values and (name in row.values or name in row.errors):
                        yield section, row, old, name


def _growth(row: Row, old: Row, name: str) -> float | None:
    return row.values[name] / old.values[name] if name in row.values and old.values.get(name) else None


def print_losses(run: Report, earlier: Report) -> bool:
    """Returns whether there are any. Cards differ, so each loss comes with how the floor and the peers changed."""
    pairs = list(_pairs(run, earlier))
    if not pairs:
        raise ValueError("--compare: the two results have no figure of kvsieve in common")
    lines = []
    for section, row, old, name in pairs:
        if name not in row.values or row.values[name] > _MOST_GROWTH * old.values[name]:
            others = {other: _growth(row, old, other) for other in section.contenders if not is_ours(other)}
            changes = ", ".join(f"{other} {times(growth)}" for other, growth in others.items() if growth)
            figures = (cell(old, name), cell(row, name), times(_growth(row, old, name)))
            lines.append([section.name, row.name, name, *figures, changes])

    title = f"{len(lines)} of {len(pairs)} figures are more than {_MOST_GROWTH - 1:.0%} worse than before"
    if lines:
        print_grid(Grid(title, ["suite", "case", "contender", "before", "now", "change", "the others"], lines))
    else:
        print_title(title)
    devices = {section.name: section.machine.get("device") for section in earlier.sections}
    for name, device in {section.name: section.machine.get("device") for section, *_ in pairs}.items():
        if device != devices[name]:
            print(f"{name} ran on {device}, and before on {devices[name]}")
    return bool(lines)
