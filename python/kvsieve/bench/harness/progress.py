"""A line in a terminal that says how far a run has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta


@contextmanager
def progress(total: int) -> Iterator[Callable[[int, str], None]]:
    """Yields what shows a count and a name. Nothing is written to a pipe, and the line is cleared at the end."""
    start = time.monotonic()

    def write(line: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)

    def show(done: int, name: str) -> None:
        write(f"{done:,} of {total:,}  {timedelta(seconds=int(time.monotonic() - start))}  {name}")

    try:
        yield show
    finally:
        write("")
