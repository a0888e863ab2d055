"""For tests of what happens only once in a process."""

import os
import subprocess
import sys


def run_in_new_process(function, device):
    """Calls a test module's function(device) in a new interpreter, and fails if that does."""
    program = f"import torch, {function.__module__} as module; module.{function.__name__}(torch.device('{device}'))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=120, check=False
    )
    assert result.returncode == 0, result.stderr[-3000:]
