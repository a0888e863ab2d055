"""Draws a report as one picture, a panel for each suite."""

import math
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from .case import NORMAL
from .report import Report, Row, Section
from .tables import figure

Styles = dict[str, dict[str, Any]]

_BLUE, _GREY = "#1259c3", "#6b7280"
_STYLES: Styles = {
    "floor": {"color": "#111827", "marker": "|", "markersize": 11, "markeredgewidth": 1.8, "zorder": 6},
    "kvsieve": {"color": _BLUE, "marker": "o", "markersize": 6.5, "zorder": 5},
    "kvsieve-wide": {"color": _BLUE, "marker": "o", "markersize": 10, "markerfacecolor": "none", "zorder": 4},
    "kvsieve-default": {"color": "#5bb8e8", "marker": "D", "markersize": 5},
    "kvsieve-flat": {"color": "#0b7285", "marker": "P", "markersize": 6.5},
    "kvsieve-scores": {"color": _BLUE, "marker": "s", "markersize": 5},
    "kvsieve-scores-flat": {"color": "#0b7285", "marker": "s", "markersize": 8, "markerfacecolor": "none"},
    "torch": {"color": "#9ca3af", "marker": "x", "markersize": 6},
    "deepgemm": {"color": "#e8a33d", "marker": "s", "markersize": 5, "markerfacecolor": "none"},
    "chain": {"color": "#d9480f", "marker": "s", "markersize": 6},
    "chain-wide": {"color": "#d9480f", "marker": "s", "markersize": 9, "markerfacecolor": "none"},
    "flashinfer": {"color": "#a1887f", "marker": "d", "markersize": 5},
    "sglang-v2": {"color": "#e64980", "marker": "^", "markersize": 8, "markerfacecolor": "none"},
}
_OTHER_COLOURS = ("#2b8a3e", "#862e9c", "#0b7285", "#c2255c", "#5c3d2e", "#e67700", "#364fc7")
_OTHER_MARKERS = "v^<>*hpX"
_MAX_LABELLED_CASES = 40
_LINE_INCHES = 0.24
_MARGIN_LINES = 4


def _styles(contenders: list[str]) -> Styles:
    """No two are alike, since the numbers of the other colours and markers have no common factor."""
    others = zip(cycle(_OTHER_COLOURS), cycle(_OTHER_MARKERS))
    drawn = ({"color": colour, "marker": marker, "markersize": 6} for colour, marker in others)
    return {name: {"linestyle": "none", **(_STYLES.get(name) or next(drawn))} for name in contenders}


def _shown(section: Section, row: Row, divisor: float = 1.0) -> dict[str, float]:
    return {name: value / divisor for name, value in row.values.items() if name in section.contenders}


def _lines(section: Section) -> int:
    """A panel's height, in lines of text."""
    if section.has_patterns:
        return len({row.pattern for row in section.rows})
    return len(section.rows) if len(section.rows) <= _MAX_LABELLED_CASES else 12


def _draw_cases(axes: Axes, section: Section, styles: Styles) -> None:
    """A line for each case, with a mark for each contender. Many cases go unnamed, in order of their size."""
    labelled = len(section.rows) <= _MAX_LABELLED_CASES
    rows = section.rows if labelled else sorted(section.rows, key=lambda row: row.num_keys)
    # Times of many sizes are easier to compare as multiples of their floors.
    relative = labelled and len(rows) > 1 and all("floor" in row.values for row in rows)
    points = [_shown(section, row, row.values["floor"] if relative else 1.0) for row in rows]
    for name in section.columns:
        style = dict(styles[name])
        if not labelled:
            style["markersize"] /= 2
        axes.plot([point.get(name, math.nan) for point in points], range(len(rows)), **style)
    if labelled:
        labels = [f"{row.name} ({figure(row.values['floor'])} us)" if relative else row.name for row in rows]
        axes.set_yticks(range(len(rows)), labels)
    else:
        axes.set_yticks([])
        axes.set_ylabel(f"{len(rows)} batches,\nfewest keys at the top")
    axes.set_ylim(len(rows) - 0.4, -0.6)

    values = [value for point in points for value in point.values()]
    if section.metric == "time" and max(values) > 10 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.1 * max(values) or 1)
    unit = "time as a multiple of the read floor (in brackets)" if relative else section.unit
    axes.set_xlabel(f"{unit}, less is better", color=_GREY)
    axes.grid(color="#e5e7eb", linewidth=0.7)


def _draw_patterns(axes: Axes, section: Section) -> None:
    slowdowns = section.slowdowns(section.columns[0])
    patterns = list(dict.fromkeys(row.pattern for row in section.rows if row.pattern != NORMAL))
    shapes = list(dict.fromkeys(row.shape for row in section.rows))
    cells = [[slowdowns.get((pattern, shape), math.nan) for shape in shapes] for pattern in patterns]
    axes.imshow(cells, cmap="Oranges", vmin=1, vmax=3, aspect="auto")
    for y, line in enumerate(cells):
        for x, slowdown in enumerate(line):
            text = "" if math.isnan(slowdown) else f"{figure(slowdown)}x"
            axes.text(x, y, text, ha="center", va="center", fontsize=9, color="white" if slowdown > 2.2 else "black")
    axes.set_xticks(range(len(shapes)), shapes)
    axes.set_yticks(range(len(patterns)), patterns)
    axes.set_xlabel("time as a multiple of the time on normal scores", color=_GREY)


def _columns(sections: list[Section]) -> list[list[Section]]:
    """Deals the panels into one or two columns of about the same height."""
    columns: list[list[Section]] = [[] for _ in sections[:2]]
    for section in sections:
        min(columns, key=_height).append(section)
    return columns


def _height(column: list[Section]) -> int:
    return sum(_lines(section) + _MARGIN_LINES for section in column)


def save_plot(report: Report, path: Path, comment: str | None = None) -> None:
    sections = [section for section in report.sections if any(_shown(section, row) for row in section.rows)]
    if not sections:
        raise ValueError("there are no figures to plot")
    styles = _styles(list(dict.fromkeys(name for section in sections for name in section.columns)))
    columns = _columns(sections)
    size = (8 * len(columns), 1.2 + _LINE_INCHES * max(map(_height, columns)))
    picture = Figure(figsize=size, layout="constrained")
    for column, part in zip(columns, picture.subfigures(1, len(columns), squeeze=False)[0], strict=True):
        heights = [_lines(section) + 0.5 for section in column]
        panels = part.subplots(len(column), 1, height_ratios=heights, squeeze=False)[:, 0]
        for section, axes in zip(column, panels, strict=True):
            if section.has_patterns:
                _draw_patterns(axes, section)
            else:
                _draw_cases(axes, section, styles)
            axes.set_title(section.title, loc="left", fontsize=11, fontweight="bold")
            axes.tick_params(which="both", length=0, labelsize=9)
            axes.spines[:].set_visible(False)

    handles = [Line2D([], [], label=title, **styles[name]) for name, title in report.titles.items() if name in styles]
    picture.legend(handles=handles, loc="outside lower center", ncols=len(columns) * 2 + 1, frameon=False, fontsize=9)
    devices = " and ".join(dict.fromkeys(section.machine["device"] for section in sections))
    picture.suptitle(f"kvsieve on {devices}", fontsize=14, fontweight="bold", parse_math=False)
    picture.savefig(path, dpi=110, format="png", metadata={"Comment": comment})
