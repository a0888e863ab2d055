"""Each test module here runs in its engine's own environment, on the CPU, with the plug-in asked for."""

import importlib.util
import logging
import os
import pathlib
import sys
from unittest import mock

import pytest
import tomllib

import kvsieve

ROOT = pathlib.Path(__file__).parents[2]

# The engines build their metadata with Triton kernels, which its interpreter runs on CPU tensors.
os.environ.update(KVSIEVE_PLUGIN="1", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


class _WithoutItsEngine(pytest.Module):
    def collect(self):
        pytest.skip("needs the engine's environment, which `make test-engines` makes")


def pytest_pycollect_makemodule(module_path, parent):
    """A module is named test_ENGINE or test_ENGINE_TOPIC."""
    if importlib.util.find_spec(module_path.stem.split("_")[1]) is None:
        return _WithoutItsEngine.from_parent(parent, path=module_path)
    return None


@pytest.fixture(scope="session")
def entry_points(tmp_path_factory):
    """Registers the entry points of pyproject.toml as installing the package would, for spawned processes too."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    record = tmp_path_factory.mktemp("site") / "kvsieve-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: kvsieve\nVersion: 0\n")
    (record / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
            for group, points in groups.items()
        )
    )
    sys.path.append(str(record.parent))


@pytest.fixture
def calls():
    with mock.patch.object(kvsieve, "index_topk", wraps=kvsieve.index_topk) as spy:
        yield spy.call_args_list


@pytest.fixture
def attended():
    with mock.patch.object(kvsieve, "sparse_mla_attention", wraps=kvsieve.sparse_mla_attention) as spy:
        yield spy.call_args_list


@pytest.fixture
def without_sglangs_kernels(monkeypatch):
    """The metadata then holds no plan for the CUDA kernels that the plug-in replaces, and plans no dense attention."""
    monkeypatch.setenv("SGLANG_OPT_USE_TOPK_V2", "0")
    monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")


@pytest.fixture
def sglang_log(caplog):
    """SGLang's log at its default level, in which nothing has been said yet."""
    from sglang.srt.utils import print_info_once, print_warning_once

    print_info_once.cache_clear()
    print_warning_once.cache_clear()
    caplog.set_level(logging.INFO)
    return caplog


@pytest.fixture
def vllm_log(caplog, monkeypatch):
    """vLLM's log at its default level, in which nothing has been said yet."""
    from vllm import logger
    from vllm.config.logging import LoggingConfig

    logger.configure_logging(LoggingConfig())
    logger._print_info_once.cache_clear()
    logger._print_warning_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [caplog.handler])
    return caplog


@pytest.fixture
def bare_card(monkeypatch):
    """Call it with a compute capability's major number: such a card, on `portable`, with no DeepGEMM or FlashMLA."""

    def pretend(generation):
        for package in ("deep_gemm", "flash_mla"):
            monkeypatch.setitem(sys.modules, package, None)
        monkeypatch.setattr("kvsieve.integrations._engines.card_generation", lambda device: generation)
        monkeypatch.setattr(kvsieve, "backend", lambda device: "portable")

    return pretend
