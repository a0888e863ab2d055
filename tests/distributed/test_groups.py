"""`kvsieve.distributed` in real process groups. One torchrun for each runs all cases of `worker.py`."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from distributed import worker
from kvsieve import distributed
from support.backends import SWITCHES, why_missing
from support.inputs import make_batch

# The last id makes `-k "hopper or portable"` select it.
GROUPS = {"gloo_2": ("gloo", 2), "gloo_4": ("gloo", 4), "nccl_hopper_or_portable": ("nccl", 1)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize(("transport", "size"), GROUPS.values(), ids=GROUPS)
def test_every_rank_passes_every_case(transport, size, tmp_path):
    if transport == "nccl" and (reason := why_missing("portable")):
        pytest.skip(reason)
    environment = {name: value for name, value in os.environ.items() if name not in SWITCHES}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, *address, worker.__file__, transport, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr[-12000:]
    assert len(list(tmp_path.glob("rank_*_passed"))) == size


def test_a_call_without_a_process_group_says_so():
    with pytest.raises(ValueError, match="there is no process group"):
        make_batch(torch.device("cpu"), [10]).call(distributed.index_topk, 4)
