"""Writes the figures of the README and of docs/performance.md from the committed results.

`layout` says which figures the pages show, `blocks` words them, and `engine` does both for SGLang's. `results` merges a
run into the file. A page marks each place with `<!-- results: NAME -->` and `<!-- end of results -->`, and the text
between the two is replaced.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from ..harness.report import Report
from . import blocks, layout
from .results import merge

RESULTS = Path("docs/results.json")
PAGES = (Path("README.md"), Path("docs/performance.md"))
PLOT = Path("docs/decode.png")

_PLACE = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end of results -->)", re.DOTALL)


def _filled(page: Path, text: str, results: Report) -> str:
    def fill(place: re.Match[str]) -> str:
        if "<!-- results:" in place[0].removeprefix(place[1]):
            raise ValueError(f"{page}: the place {place[2]!r} has no end")
        if place[2] == "plot":
            link = PLOT.relative_to(page.parent).as_posix()
            block = f"![{layout.PLOT_CAPTION}]({link})" if blocks.plotted(results) else ""
        else:
            block = blocks.block(place[2], results)
        return f"{place[1]}{block}\n{place[3]}" if block else place[1] + place[3]

    return _PLACE.sub(fill, text)


def _fingerprint(plotted: Report) -> str:
    """A picture's bytes differ between versions of matplotlib, so it carries a digest of the figures that it shows."""
    (section,) = plotted.sections
    shown = (section.machine["device"], plotted.titles, [(row.name, row.values) for row in section.rows])
    return hashlib.sha256(repr(shown).encode()).hexdigest()


def _plot_is_current(path: Path, plotted: Report | None) -> bool:
    if plotted is None:
        return not path.exists()
    return path.exists() and _fingerprint(plotted).encode() in path.read_bytes()


def _new_texts(root: Path, results: Report) -> dict[Path, str]:
    """What the pages that are out of date should say."""
    texts = {page: (root / page).read_text() for page in PAGES}
    return {page: new for page, text in texts.items() if (new := _filled(page, text, results)) != text}


def stale(root: Path) -> list[Path]:
    """The files of a checkout that differ from what its results give."""
    results = Report.load(root / RESULTS)
    return [*_new_texts(root, results), *([] if _plot_is_current(root / PLOT, blocks.plotted(results)) else [PLOT])]


def update(root: Path, runs: Sequence[Report]) -> list[str]:
    """Merges the runs into a checkout's results, and rewrites what is then stale. Returns a line for each step."""
    results = Report.load(root / RESULTS)
    lines = [line for run in runs for line in merge(results, run)]
    texts, plotted = _new_texts(root, results), blocks.plotted(results)
    if not _plot_is_current(root / PLOT, plotted):
        from ..harness.plot import save_plot  # matplotlib is optional

        if plotted is None:
            (root / PLOT).unlink()
        else:
            save_plot(plotted, root / PLOT, _fingerprint(plotted))
        lines.append(f"updated {PLOT}")
    if runs:
        results.save(root / RESULTS)
    for page, text in texts.items():
        (root / page).write_text(text)
        lines.append(f"updated {page}")
    return lines
