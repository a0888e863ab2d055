"""Side streams, on which a decode graph runs the small matrix products of a layer beside each other."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode


class Branch:
    """Outside the capture of a decode step its work stays on the current stream, where it costs the host less."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._is_open = False

    def fork(self, forward_batch: Any) -> None:
        """The branch may start once the current stream has come this far."""
        if self._is_open or not get_is_capture_mode() or forward_batch.forward_mode.is_extend_without_speculative():
            return
        self._stream = self._stream or torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        self._is_open = True

    @contextlib.contextmanager
    def running(self, forward_batch: Any) -> Iterator[None]:
        self.fork(forward_batch)
        with torch.cuda.stream(self._stream) if self._is_open else contextlib.nullcontext():
            yield

    def join(self) -> None:
        if self._stream and self._is_open:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._is_open = False


INDEX_KEYS = Branch()
ATTENTION_QUERIES = Branch()
