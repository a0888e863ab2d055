"""Fast math in the flags of a build does not reach the library's code."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

COMMANDS = Path(__file__).parents[2] / "build/cmake/compile_commands.json"
PROBES = {
    ".cpp": (["-ffast-math"], "-S", "float f(float a, float b) { return a != a ? 0 : (a + 1) - 1 + a / 3 * b; }"),
    ".cu": (["--use_fast_math"], "-ptx", "__global__ void f(float* a) { a[0] = fmaxf(a[1] / a[2], sqrtf(a[3])); }"),
}


@pytest.mark.parametrize("suffix", PROBES)
def test_fast_math_changes_no_instruction(tmp_path, suffix):
    entries = json.loads(COMMANDS.read_text()) if COMMANDS.exists() else []
    commands = [shlex.split(e["command"]) for e in entries if "/src/" in e["file"] and e["file"].endswith(suffix)]
    if not commands or not Path(commands[0][0]).exists():
        pytest.skip(f"this checkout has not built a {suffix} file")
    compiler, *flags = commands[0][: commands[0].index("-o")]
    flags = [flag for flag in flags if flag not in ("-c", "-x", "cu") and not flag.startswith(("-gencode", "/"))]
    fast, stage, source = PROBES[suffix]
    probe = tmp_path / f"probe{suffix}"
    probe.write_text(source)

    def assembly(first_flags):
        """CMake puts a project's flags before a target's own."""
        command = [compiler, *first_flags, *(f for f in flags if f != "-isystem"), stage, probe, "-o", "-"]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    assert assembly(fast) == assembly([]) != ""
