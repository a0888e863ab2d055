"""A call's process group, and how its ranks learn that one of them has failed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

_REPORT_BYTES = 512
_READY, _FAILED = "+", "-"


class RankError(RuntimeError):
    """Another rank failed in its own part of a call. No rank has a result, and the group can be used again."""


class Ranks:
    """The group of one call. `like` is the argument whose device the call runs on, which nothing has checked yet."""

    def __init__(self, call: str, group: "dist.ProcessGroup | None", like: object) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError(f"{call}: there is no process group, expected torch.distributed.init_process_group first")
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"{call}: group does not hold this process, expected a group that it is a rank of")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"{call}: group has type {type(group).__name__}, expected a ProcessGroup or None")
        self._call, self._group = call, group
        self._device = like.device if isinstance(like, Tensor) else None
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)

    def gather(self, own: Tensor, gathered: Tensor) -> None:
        """Fills gathered[r] with rank r's `own`. Both are contiguous."""
        if own.numel() > 0:
            dist.all_gather_into_tensor(gathered.view(-1), own.view(-1), group=self._group)

    def exchange(self, own: Tensor, received: Tensor) -> None:
        """Fills received[r] with this rank's equal part of rank r's `own`. Both are contiguous."""
        if own.numel() > 0:
            dist.all_to_all_single(received.view(-1), own.view(-1), group=self._group)

    @contextmanager
    def own_part(self, check_ranks: bool) -> Iterator[dict[str, object]]:
        """Surrounds all that can fail on one rank alone. The body notes what the ranks must agree on.

        With `check_ranks` the ranks then swap reports, and all raise if one did or if they disagree. A report has a
        fixed size, so a rank can send one however bad its arguments are.
        """
        terms: dict[str, object] = {}
        if not check_ranks or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            yield terms
            return
        try:
            yield terms
            if self._device is not None and self._device.type not in self._device_types():
                expected = " or ".join(self._device_types())
                raise ValueError(f"{self._call}: the tensors are on {self._device}, expected {expected} to match group")
        except Exception as error:
            self._swap_reports(f"{_FAILED}{type(error).__name__}: {error}")
            raise
        text = ", ".join(f"{name}={value}" for name, value in terms.items())
        self._judge(self._swap_reports(f"{_READY}{self._call} with {text}"))

    def _judge(self, reports: list[str]) -> None:
        for rank, report in enumerate(reports):
            if report.startswith(_FAILED):
                raise RankError(f"{self._call}: rank {rank} failed with {report[1:]}")
        for rank, report in enumerate(reports):
            if report != reports[0]:
                raise ValueError(
                    f"{self._call}: rank {rank} called {report[1:]}, expected {reports[0][1:]} to match rank 0"
                )

    def _device_types(self) -> list[str]:
        return [pair.partition(":")[0] for pair in dist.get_backend_config(self._group).split(",")]

    def _report_device(self) -> torch.device:
        """The CPU if the group allows, so that no stream is waited for."""
        if "cpu" in self._device_types():
            return torch.device("cpu")
        return self._device if self._device is not None and self._device.type == "cuda" else torch.device("cuda")

    def _swap_reports(self, report: str) -> list[str]:
        padded = report.encode(errors="replace")[:_REPORT_BYTES].ljust(_REPORT_BYTES, b"\0")
        own = torch.frombuffer(bytearray(padded), dtype=torch.uint8).to(self._report_device())
        gathered = own.new_empty(self.size, _REPORT_BYTES)
        self.gather(own, gathered)
        return [bytes(line).rstrip(b"\0").decode(errors="replace") for line in gathered.tolist()]
