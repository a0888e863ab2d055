"""The `backend` fixture, which runs a test on every back end that this machine has."""

from types import SimpleNamespace

import pytest
import torch

import kvsieve
from support.backends import GPU_BACKENDS, SIMD_LEVELS, SWITCHES, Backend, default_simd_level, why_missing

MARKERS = (
    "gpu: runs on the GPU back ends only",
    "simd(*levels): reaches code with SIMD levels, so it runs at these, or at all, besides the default one",
    "slow: too heavy for `simd`, so it runs at the default level only",
    "sanitizer: a few calls that reach every kernel path, for compute-sanitizer",
)
FAULTED_TEST = pytest.StashKey[str]()

# These need environments of their own, and `make test-engines` names them.
collect_ignore = ["engines"]


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def applies(item):
    name = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if item.get_closest_marker("gpu"):
        if name is None:
            raise pytest.UsageError(f"{item.nodeid} needs the backend fixture, or -k 'hopper or portable' misses it")
        return name in GPU_BACKENDS
    if name in (None, *GPU_BACKENDS, f"cpu_{default_simd_level()}"):
        return True
    simd = item.get_closest_marker("simd")
    return simd and not item.get_closest_marker("slow") and name.removeprefix("cpu_") in (simd.args or SIMD_LEVELS)


def pytest_collection_modifyitems(items):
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
