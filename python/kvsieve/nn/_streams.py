"""Runs a layer's branches on side streams."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.cuda import Event, Stream


class Branches(NamedTuple):
    keys: Stream
    weights: Stream
    queries: Stream


def check_streams(call: str, device: torch.device, streams: Sequence[Stream] | None, ready: Event | None) -> None:
    if not isinstance(streams, list | tuple | None):
        raise TypeError(f"{call}: streams has type {type(streams).__name__}, expected a list of torch.cuda.Stream")
    if not streams and ready is None:
        return
    if torch.compiler.is_compiling():
        raise ValueError(f"{call}: got streams or q_lora_ready under torch.compile, expected neither")
    for stream in streams or ():
        if not isinstance(stream, Stream):
            raise TypeError(f"{call}: streams holds a {type(stream).__name__}, expected a torch.cuda.Stream")
        if stream.device != device:
            raise ValueError(f"{call}: streams holds one on device {stream.device}, expected {device} to match x")
    if not isinstance(ready, Event | None):
        raise TypeError(f"{call}: q_lora_ready has type {type(ready).__name__}, expected a torch.cuda.Event")
    if device.type != "cuda":
        raise ValueError(f"{call}: got q_lora_ready, expected None since x is on device {device}")


@contextmanager
def forked(device: torch.device, streams: Sequence[Stream]) -> Iterator[Branches]:
    """The first three streams, and the current one for each that is lacking. All are joined again, even on an error."""
    current = torch.cuda.current_stream(device)
    count = len(Branches._fields)
    branches = Branches(*[*streams, *[current] * count][:count])
    sides = [stream for stream in dict.fromkeys(branches) if stream != current]
    start = current.record_event()
    for stream in sides:
        stream.wait_event(start)
    try:
        yield branches
    finally:
        for stream in sides:
            current.wait_stream(stream)
