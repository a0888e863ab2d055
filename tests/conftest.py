"""The `backend` fixture, which runs a test on every back end that this machine has."""

import functools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import kvsieve

GPU_BACKENDS = ("hopper", "portable")
SIMD_LEVELS = ("scalar", "avx2", "avx512", "avx512bf16")
SWITCHES = ("KVSIEVE_BACKEND", "KVSIEVE_CPU", "KVSIEVE_CHECK")
MARKERS = (
    "gpu: runs on the GPU back ends only",
    "slow: heavy, or starts a process; on the CPU it runs at the default SIMD level only",
    "sanitizer: a few calls that reach every kernel path, for compute-sanitizer",
)
FAULTED_TEST = pytest.StashKey[str]()

# These need environments of their own, and `make test-engines` names them.
collect_ignore = ["engines"]


class Backend:
    def __init__(self, name):
        self.name = name
        self.is_gpu = name in GPU_BACKENDS
        self.device = torch.device("cuda:0" if self.is_gpu else "cpu")

    def __repr__(self):
        return self.name

    @functools.cached_property
    def workspace(self):
        """Shared by all the calls of one test, so each call depends on the last having left it clean."""
        return kvsieve.new_workspace(self.device)

    def uninitialised(self, count, dtype):
        """Gigabytes of which a test touches little. On the CPU the rest is never committed."""
        try:
            return torch.empty(count, dtype=dtype, device=self.device)
        except RuntimeError as error:
            pytest.skip(f"not enough memory: {error}")


@functools.cache
def default_simd_level():
    with mock.patch.dict(os.environ):
        os.environ.pop("KVSIEVE_CPU", None)
        return kvsieve.build_info()["cpu_simd"]


@functools.cache
def why_missing(name):
    if name not in GPU_BACKENDS:
        with mock.patch.dict(os.environ, KVSIEVE_CPU=name.removeprefix("cpu_")):
            try:
                kvsieve.build_info()
            except ValueError as error:
                return str(error)
        return None
    if not torch.cuda.is_available():
        return "no CUDA device"
    if not kvsieve.build_info()["cuda"]:
        return "kvsieve was built without CUDA"
    capability = torch.cuda.get_device_capability(0)
    if capability < (8, 0) or (name == "hopper" and capability != (9, 0)):
        return f"{name} does not run on compute capability {capability}"
    return None


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_collection_modifyitems(items):
    def applies(item):
        name = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if name is None or name in GPU_BACKENDS:
            return True
        if item.get_closest_marker("gpu"):
            return False
        return not item.get_closest_marker("slow") or name == f"cpu_{default_simd_level()}"

    items[:] = filter(applies, items)


@pytest.fixture(params=[*GPU_BACKENDS, *(f"cpu_{level}" for level in SIMD_LEVELS)])
def backend(request, monkeypatch):
    if reason := why_missing(request.param):
        pytest.skip(reason)
    for switch in SWITCHES:
        monkeypatch.delenv(switch, raising=False)
    backend = Backend(request.param)
    if not backend.is_gpu:
        monkeypatch.setenv("KVSIEVE_CPU", backend.name.removeprefix("cpu_"))
        yield backend
        return

    # A fault ends the CUDA context. One failure is reported for it, not one for each later test.
    if FAULTED_TEST in request.config.stash:
        pytest.skip(f"the CUDA context was lost in {request.config.stash[FAULTED_TEST]}")
    monkeypatch.setenv("KVSIEVE_BACKEND", backend.name)
    yield backend
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        request.config.stash[FAULTED_TEST] = request.node.nodeid
        raise
    kvsieve.check_errors()
    # Parallel workers share the card.
    if torch.cuda.memory_reserved() > 2 << 30:
        torch.cuda.empty_cache()


@pytest.fixture(params=["own_scratch", "workspace"])
def workspace(request, backend):
    """The `workspace=` argument, left out and given."""
    return backend.workspace if request.param == "workspace" else None


@pytest.fixture
def command(capsys):
    """Runs the `kvsieve` command in this process."""
    from kvsieve import cli  # only the tests that use it pay for importing the benchmark

    def run(*arguments):
        try:
            code = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
