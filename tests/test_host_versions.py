"""An integration refuses a version of its host that it does not know."""

import importlib.metadata

import pytest

from kvsieve.integrations._versions import UnsupportedError, require_version


@pytest.mark.parametrize("installed", ["1.9", "1.9.0", "1.9.0rc1", "1.9.3.post1", "1.10.7+cu130"])
def test_a_version_in_the_range_is_accepted(monkeypatch, installed):
    monkeypatch.setattr(importlib.metadata, "version", {"host": installed}.get)
    assert require_version("host", "1.9.0", "1.11") is None


@pytest.mark.parametrize("installed", ["1.8.9", "1.11", "1.11.0.dev0", "2.0", "0.0.0", "unknown"])
def test_another_version_is_refused_by_name(monkeypatch, installed):
    monkeypatch.setattr(importlib.metadata, "version", {"host": installed}.get)
    with pytest.raises(UnsupportedError, match=f"supports host>=1.9.0,<1.11, but {installed} is installed"):
        require_version("host", "1.9.0", "1.11")


def test_a_missing_host_is_refused():
    with pytest.raises(UnsupportedError, match="which is not installed"):
        require_version("kvsieve-has-no-such-host", "1", "2")
