"""Stands in for an engine's process. Its job's given arguments say in which step it crashes or hangs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

job, model, record_file = json.loads(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])
scheduler = subprocess.Popen(["sleep", "60"])
record = {"seconds": {}, "memory": {"scheduler": scheduler.pid}}


def save():
    record_file.with_suffix(".fake").write_text(json.dumps(record))
    record_file.with_suffix(".fake").replace(record_file)


save()
for step in ("start", "time", "check"):
    sys.stdin.readline()
    began, fault = time.time(), job["given_arguments"].get(f"{job['side']}_{step}")
    assert model.is_dir() and Path(os.environ["TMPDIR"]) == model.parent
    if fault == "crash":
        print("ValueError: out of luck\nshutting down", flush=True)
        os._exit(1)
    time.sleep(60 if fault == "hang" else 0.02)
    record["seconds"][step] = [began, time.time()]
    save()
