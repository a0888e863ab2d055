"""The results of a run, and their JSON form. Tables and plots need nothing else."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .case import NORMAL, Metric

_FORMAT = 2
BASELINE = "baseline"
RIVALS = ("chain", "flashinfer", "torch")  # contenders that do all of index_topk's job


def is_ours(contender: str) -> bool:
    return contender.startswith("kvsieve")


@dataclass
class Row:
    """A case's figures and failures, by contender."""

    name: str
    shape: str
    pattern: str
    num_rows: int
    num_keys: int
    values: dict[str, float] = field(default_factory=dict)
    algorithms: dict[str, str] = field(default_factory=dict)  # the fastest, where a contender has several
    errors: dict[str, str] = field(default_factory=dict)
    baseline: str | None = None  # the row that this one is compared with
    flop: int | None = None  # of attention or of a case with prefill rows, where arithmetic may be the bound
    deviations: dict[str, float] = field(default_factory=dict)  # from float64, as a share of the output's norm
    findings: dict[str, str] = field(default_factory=dict)  # of a check, in words. One that failed is also an error.
    # Only in stored results: the time that the case was to stay under, and its work as a multiple of its baseline's.
    target: float | None = None
    growth: float | None = None

    def record(self, contender: str, algorithm: str, value: float, deviation: float | None = None) -> None:
        """Keeps the contender's best figure."""
        if value < self.values.get(contender, math.inf):
            self.values[contender] = round(value, 3)
            if algorithm:
                self.algorithms[contender] = algorithm
            if deviation is not None:
                self.deviations[contender] = round(deviation, 7)

    def teraflops(self, contender: str) -> float | None:
        return self.flop / self.values[contender] / 1e6 if self.flop and self.values.get(contender) else None

    def ratio(self, numerator: str, denominator: str) -> float | None:
        if numerator in self.values and self.values.get(denominator):
            return self.values[numerator] / self.values[denominator]
        return None


@dataclass
class Section:
    """A suite's results."""

    name: str
    title: str
    metric: Metric
    contenders: list[str]
    rows: list[Row] = field(default_factory=list)
    rivals: Sequence[str] = RIVALS
    machine: dict[str, str] = field(default_factory=dict)  # the device and the versions that it ran on
    num_cases: int | None = None  # of the whole suite

    def add(self, row: Row) -> None:
        """A second try at the last case takes its place, and keeps its failures."""
        if self.rows and self.rows[-1].name == row.name:
            row.errors = self.rows.pop().errors | row.errors
        self.rows.append(row)

    @property
    def unit(self) -> str:
        return {"scratch": "MiB", "memory": "MiB", "launches": "launches"}.get(self.metric, "us")

    @property
    def columns(self) -> list[str]:
        """The contenders that have something to show."""
        return [name for name in self.contenders if any(name in row.values or name in row.errors for row in self.rows)]

    @property
    def subject(self) -> str:
        """The contender that a case's ratios and rate are about: the first of ours."""
        return next((name for name in self.contenders if is_ours(name)), "kvsieve")

    def subject_of(self, row: Row) -> str:
        """The same in a suite of several calls, where each of ours runs only its own cases."""
        ran = (name for name in self.contenders if is_ours(name) and (name in row.values or name in row.errors))
        return next(ran, self.subject)

    @property
    def has_patterns(self) -> bool:
        return len({row.pattern for row in self.rows}) > 1

    def slowdowns(self, contender: str) -> dict[tuple[str, str], float]:
        """Each (pattern, shape)'s time as a multiple of that of normal scores on its baseline, or else on itself."""
        rows = [row for row in self.rows if contender in row.values]
        normal = {row.shape: row.values[contender] for row in rows if row.pattern == NORMAL}
        return {
            (row.pattern, row.shape): row.values[contender] / normal[row.baseline or row.shape]
            for row in rows
            if normal.get(row.baseline or row.shape)
        }

    def slowdown(self, row: Row, contender: str) -> float | None:
        return self.slowdowns(contender).get((row.pattern, row.shape))

    def speedup(self, row: Row, contender: str, against: str) -> float | None:
        """Against another contender, or against BASELINE."""
        slowdown = self.slowdown(row, contender) if against == BASELINE else row.ratio(contender, against)
        return 1 / slowdown if slowdown else None

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Section":
        fields.pop("goals", None)  # in stored results. They hold no figure.
        return Section(**{**fields, "rows": [Row(**row) for row in fields["rows"]]})


@dataclass
class Report:
    titles: dict[str, str]  # of the contenders
    notes: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    stopped_at: str | None = None  # the case in progress, in a run that was cut short

    def failures(self) -> list[tuple[str, str]]:
        """Each failed figure's contender, and a line that says where and why."""
        return [
            (name, f"{section.name} {row.name}, {name}: {error}")
            for section in self.sections
            for row in section.rows
            for name, error in row.errors.items()
        ]

    def save(self, path: Path) -> None:
        """Writes a line for each case. The file is replaced in one step, so a run that is killed leaves a whole one."""
        text = json.dumps({"format": _FORMAT, **vars(self)}, default=_json_fields)
        target = path.resolve()
        draft = target.with_name(f"{target.name}.part")
        draft.write_text(text.replace('{"name": ', '\n{"name": ') + "\n")
        draft.replace(target)

    @staticmethod
    def load(path: Path) -> "Report":
        try:
            fields = json.loads(path.read_text())
            format = fields.pop("format")
            if format == 1:
                machine = fields.pop("machine")  # one for all suites
                fields["sections"] = [section | {"machine": machine} for section in fields["sections"]]
            elif format != _FORMAT:
                raise ValueError("unknown format")
            sections = [Section.from_json(section) for section in fields.pop("sections")]
            return Report(**fields, sections=sections)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} was not written by this version of `kvsieve bench --json`") from error


def _json_fields(part: Row | Section) -> dict[str, Any]:
    """A row leaves out the fields that hold nothing."""
    return {name: value for name, value in vars(part).items() if not isinstance(part, Row) or value not in (None, {})}
