"""What a soak has done, and its tables."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from kvsieve.bench.harness.tables import Grid, print_facts, print_grid

from .case import Case
from .memory import FEWEST_READINGS, MIB, quarters

_COLUMNS = ("cases", "calls", "in graphs", "with a workspace")


@dataclass
class Summary:
    counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by call, then by column
    memory: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # by gauge: bytes after each round
    rounds: int = 0
    holds: int = 0
    seconds: float = 0.0
    repeating_seconds: float = 0.0
    holding_seconds: float = 0.0
    error: BaseException | None = None
    failure: str = ""  # the error, with what is needed to reproduce it

    @property
    def calls(self) -> int:
        return self.total("calls")

    def total(self, column: str) -> int:
        return sum(counts[column] for counts in self.counts.values())

    def count(self, case: Case, calls: int, in_graphs: int) -> None:
        more = {"calls": calls, "in graphs": in_graphs, "with a workspace": calls * case.uses_workspace}
        self.counts[case.call].update(more)


def _memory_fact(readings: list[int]) -> str:
    if len(readings) < FEWEST_READINGS:
        return f"{readings[-1] / MIB:,.1f} MiB; growth is not judged in fewer than {FEWEST_READINGS} rounds"
    return f"{', '.join(f'{median / MIB:,.1f}' for median in quarters(readings))} MiB in the run's quarters"


def print_summary(summary: Summary) -> None:
    lines = [[call, *(f"{counts[column]:,}" for column in _COLUMNS)] for call, counts in summary.counts.items()]
    lines.append(["all", *(f"{summary.total(column):,}" for column in _COLUMNS)])
    print_grid(Grid("Checked calls", ["call", *_COLUMNS], lines))
    facts = {
        "rounds": f"{summary.rounds:,}",
        "time": f"{summary.seconds:.1f} s, of which {summary.repeating_seconds:.1f} s repeating cases",
        "holder": f"{summary.holds:,} launches, in flight for {summary.holding_seconds:.1f} s",
        **{f"memory, {gauge}": _memory_fact(readings) for gauge, readings in summary.memory.items()},
        "result": "passed" if summary.error is None else "FAILED",
    }
    print()
    print_facts(facts)
