"""An integration accepts a tested release of its host, and a later one in which what it relies on is unchanged."""

import importlib.metadata
import re
import runpy
import sys
from pathlib import Path

import pytest

from kvsieve.integrations import _versions
from kvsieve.integrations._digests import digests
from kvsieve.integrations._versions import UnsupportedError, changed_names, read_record, require_host, require_version

SOURCE = '''
from .kernels import fast, slow
raise SystemExit("the check must not import the host")
PAGE = 64

class Indexer(Base):
    k: int = 2048

    def __init__(self):
        self.scale, self.bias = 1.0, 0.0

    @traced
    def pick(self, rows, *, causal=True):
        """Picks."""
        return fast(rows, f"{self.k:{PAGE}}", "\\U0001fae8")

    def log(self):
        scale = 2

if on_gpu:
    def store(): return 1
else:
    def store(): return 2
'''
NAMES = [f"vllm.layers:{name}" for name in ("fast", "PAGE", "Indexer.k", "Indexer.scale", "Indexer.pick", "store")]


class Host:
    """A made-up vLLM, of which release 1.9.0 is recorded."""

    def __init__(self, folder, monkeypatch):
        self.monkeypatch = monkeypatch
        self.module, self.record_file = folder / "vllm" / "layers.py", folder / "relied_on.txt"
        self.module.parent.mkdir()
        self.module.with_name("__init__.py").write_text("raise SystemExit")
        self.record_file.write_text("\n".join(["# A comment", "tested", "", *NAMES]))
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(_versions, "record_path", lambda host: self.record_file)
        self.install("1.9.0")
        self.record()

    def install(self, version, old="", new=""):
        assert old in SOURCE
        self.module.write_text(SOURCE.replace(old, new))
        self.monkeypatch.setattr(importlib.metadata, "version", {"vllm": version}.get)

    def record(self):
        self.monkeypatch.setattr(sys, "argv", ["record_host.py", "vllm"])
        runpy.run_path(str(Path(__file__).parents[2] / "tools" / "record_host.py"), run_name="__main__")


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)


@pytest.mark.parametrize("version", ["1.9.0", "1.9.0+cu130"])
def test_a_tested_release_is_accepted_without_its_source(host, version):
    host.install(version)
    host.module.unlink()
    assert require_host("vllm") is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"""Picks."""', '"""Selects."""  # exactly'),
        ('"""Picks."""', ""),
        ("fast(rows, ", "fast(\n(rows),\n"),
        ("fast, slow", "fast, slower"),
        ("scale = 2", "scale = 3"),
        ("PAGE = 64", "PAGE = 0x40\ndef unrelated(): PAGE = 1"),
    ],
)
def test_a_later_release_is_accepted_if_what_we_rely_on_is_the_same(host, old, new):
    host.install("2.0", old, new)
    assert require_host("vllm") is None


@pytest.mark.parametrize("version", ["1.9.0.post1", "1.9.0rc1", "1.10.1.dev3+g5e1f"])
@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        (".kernels", ".others", ["fast"]),
        ("PAGE = 64", "PAGE = 64.0", ["PAGE"]),
        ("PAGE = 64", "PAGE = 64\nPAGE *= 2", ["PAGE"]),
        ("k: int", "k: Tensor", ["Indexer.k"]),
        ("1.0, 0.0", "0.5, 0.0", ["Indexer.scale"]),
        ("scale = 2", "self.scale = 2", ["Indexer.scale"]),
        ("causal=True", "causal=None", ["Indexer.pick"]),
        ("@traced", "", ["Indexer.pick"]),
        ("return 2", "return 3", ["store"]),
        ("class Indexer", "class Picker", ["Indexer.k", "Indexer.scale", "Indexer.pick"]),
    ],
)
def test_a_later_release_is_refused_with_the_names_of_what_changed(host, version, old, new, names):
    host.install(version, old, new)
    changed = ", ".join(f"vllm.layers:{name}" for name in names)
    with pytest.raises(UnsupportedError, match=re.escape(f"replaces or reads: {changed}. Install vllm==1.9.0")):
        require_host("vllm")


def test_a_later_release_without_the_module_is_refused(host):
    host.install("2.0")
    host.module.unlink()
    with pytest.raises(UnsupportedError, match=", ".join(NAMES)):
        require_host("vllm")


@pytest.mark.parametrize("version", ["1.8.9", "0.0.0", "unknown"])
def test_an_earlier_release_is_refused(host, version):
    host.install(version)
    with pytest.raises(UnsupportedError, match=f"supports vllm>=1.9.0, but {version} is installed"):
        require_host("vllm")


def test_recording_adds_a_release_and_names_what_changed(host, capsys):
    host.install("1.10.0+cu130", "return 2", "return 3")
    capsys.readouterr()
    host.record()
    assert capsys.readouterr().out == "vllm.layers:store\n"
    assert read_record("vllm").tested == ["1.9.0", "1.10.0"] and changed_names("vllm") == []
    assert host.record_file.read_text().startswith("# A comment\n")


def test_a_name_that_the_host_lacks_is_not_recorded(host):
    text = host.record_file.read_text() + "vllm.layers:Indexer.pik\n"
    host.record_file.write_text(text)
    with pytest.raises(SystemExit, match=r"Indexer\.pik"):
        host.record()
    assert host.record_file.read_text() == text


def test_a_digest_is_the_same_under_every_python(host):
    assert digests("vllm", ["vllm.layers"]) == {"vllm.layers": "0861b0352f2e876e"}


@pytest.mark.parametrize("name", ["sglang", "transformers", "vllm"])
def test_every_listed_name_is_recorded(name):
    record = read_record(name)
    assert record.tested and record.digests and all(record.digests.values())


@pytest.mark.parametrize("installed", ["1.9", "1.9.0", "1.9.0rc1", "1.9.3.post1", "1.10.7+cu130"])
def test_a_version_in_the_range_is_accepted(monkeypatch, installed):
    monkeypatch.setattr(importlib.metadata, "version", {"host": installed}.get)
    assert require_version("host", "1.9.0", "1.11") == installed


@pytest.mark.parametrize("installed", ["1.8.9", "1.11", "1.11.0.dev0", "2.0", "0.0.0", "unknown"])
def test_another_version_is_refused_by_name(monkeypatch, installed):
    monkeypatch.setattr(importlib.metadata, "version", {"host": installed}.get)
    with pytest.raises(UnsupportedError, match=f"supports host>=1.9.0,<1.11, but {installed} is installed"):
        require_version("host", "1.9.0", "1.11")


def test_a_missing_host_is_refused():
    with pytest.raises(UnsupportedError, match="which is not installed"):
        require_version("kvsieve-has-no-such-host", "1", "2")
