"""What a spawned worker process runs. Nothing is imported until it has its environment."""

import concurrent.futures
import importlib
import importlib.metadata
import multiprocessing
import os
import sys
from unittest import mock

import pytest

LOADERS = {"sglang": "sglang.srt.plugins.load_plugins", "vllm": "vllm.plugins.load_general_plugins"}


def in_worker(function, *arguments, plugin):
    """Returns function(*arguments) from a process that is started as the engines start theirs."""
    with mock.patch.dict(os.environ, KVSIEVE_PLUGIN=plugin):
        if not plugin:
            del os.environ["KVSIEVE_PLUGIN"]
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result(timeout=600)


def load(engine):
    """Calls an engine's plug-in loader, and returns the modules of this project that the process then has."""
    module, name = LOADERS[engine].rsplit(".", 1)
    getattr(importlib.import_module(module), name)()
    return {module for module in sys.modules if module.startswith("kvsieve")}


def after_loading(module):
    """A fixture that imports a module whose name starts with an engine's, after that engine's loader has run."""

    @pytest.fixture(scope="module")
    def imported(entry_points):
        load(module.partition("_")[0])
        return importlib.import_module(module)

    return imported


def load_and_call(engine, module, name):
    load(engine)
    return getattr(importlib.import_module(module), name)()


def load_under_version(engine, version):
    """Returns what the loader raises if the engine reports this version, and this project's modules after that."""
    real = importlib.metadata.version
    with mock.patch("importlib.metadata.version", lambda name: version if name == engine else real(name)):
        try:
            load(engine)
        except BaseException as error:
            return type(error).__name__, str(error), [name for name in sys.modules if f"integrations.{engine}." in name]
    return None
