"""A positional argument is never taken for another, and `make check-peers` names each way in which a peer can drift."""

import ast
import importlib
import importlib.metadata
import pkgutil
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import check
import kvsieve.compat
from kvsieve.compat._orders import in_orders, is_flag, is_size
from originals import NOT_COMPARED, ORIGINALS, Original
from signatures import drift


@in_orders({"clean": is_flag, "width": is_size}, {"width": is_size, "height": is_size})
def score(q, scale=1.0, *, clean=False, width=0, height=0):
    return clean, width, height


def test_the_kinds_of_the_values_choose_the_order():
    assert [score(0, 1.0, *rest) for rest in ((True, 7), (1, 7), (None,))] == [
        (True, 7, 0),
        (False, 1, 7),
        (False, 0, 0),
    ]


@pytest.mark.parametrize(
    ("rest", "complaint"), [((7, True), "no order"), ((1, 2, 3), "no order"), ((None, 7), "several orders")]
)
def test_values_that_do_not_tell_the_order_are_refused(rest, complaint):
    with pytest.raises(TypeError, match=f"^score: .* fit {complaint} of .*; pass them by name"):
        score(0, 1.0, *rest)


@pytest.mark.parametrize(
    "source",
    [
        "def score(q, scale=1.0, clean=False, width=0): ...",
        "def score(q, scale, width, *, clean=False): ...",
        "@overload\ndef score(x): ...\ndef score(q): ...",
        "try:\n  def score(q, scale=1.0): ...\nexcept ImportError: pass",
        "def other(q): ...\nscore = other",
        "score = _C.score",
        "bind('score')",
        "def score(q, scale=None): ...",
    ],
)
def test_a_signature_that_ours_serves_is_no_drift(source):
    assert drift(ast.parse(source), "score", score, {"scale": "None"}) == []


DRIFTS = {
    "def rank(q): ...": ["they no longer have it there"],
    "class Other:\n  def score(q): ...": ["they no longer have it there"],
    "def score(q, *, base=2): ...": ["we lack `base`"],
    "def score(q, scale=0.5): ...": ["the default of `scale` is 0.5, and ours is 1.0"],
    "def score(q=None): ...": ["the default of `q` is None, and ours has none"],
    "def score(*, scale): ...": ["we need `q`, which they lack"],
    "def score(q, **more): ...": ["they take any `**` arguments, and we do not"],
    "def score(scale, q): ...": ["their argument 1 is `scale`, and ours is `q`"],
    "def score(q, scale, width, clean): ...": ["their argument 4 is `clean`, and ours is `height`"],
    "def score(q, scale, clean, width, height): ...": ["their argument 5 is `height`, and ours is none"],
    "def other(q, *, base): ...\nscore = other": ["we lack `base`"],
}


@pytest.mark.parametrize("source", DRIFTS)
def test_each_kind_of_drift_is_named(source):
    assert drift(ast.parse(source), "score", score, {}) == DRIFTS[source]


def test_fields_and_methods_are_compared():
    @dataclass
    class Plan:
        rows: int = 0

        def run(self, q): ...

    theirs = ast.parse("class Plan:\n  rows: int = 1\n  def run(self, q, *, base): ...")
    assert drift(theirs, "Plan", Plan, {}) == ["the default of `rows` is 1, and ours is 0"]
    assert drift(theirs, "Plan.run", Plan.run, {}) == ["we lack `base`"]


@pytest.mark.parametrize(
    ("source", "status", "report"),
    [
        ("def fast_topk_v2(score, lengths, topk): ...", 0, "vllm 9.0: agrees\n"),
        ("def fast_topk_v2(score, topk, lengths): ...", 1, "DRIFT\n  fast_topk_v2 in ops.py: their argument 2 is"),
        ("def", 1, "ops.py cannot be read"),
        (None, 1, "ops.py is gone, which held fast_topk_v2"),
    ],
)
def test_the_command_reads_an_installed_peer_and_fails_on_drift(tmp_path, monkeypatch, capsys, source, status, report):
    if source is not None:
        (tmp_path / "ops.py").write_text(source)
    monkeypatch.setattr(check, "ORIGINALS", (Original("vllm", "ops.py", "sglang", ("fast_topk_v2",)),))
    peer = SimpleNamespace(version="9.0", locate_file=tmp_path.joinpath)
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: peer)
    assert check.main(["--installed", "vllm"]) == status
    assert report in capsys.readouterr().out


def test_every_drop_in_is_compared_or_says_why_not():
    listed = {name.partition(".")[0] for original in ORIGINALS for name in original.names}
    listed.update(*NOT_COMPARED.values())
    offered = set()
    for found in pkgutil.walk_packages(kvsieve.compat.__path__, "kvsieve.compat."):
        module = importlib.import_module(found.name)
        offered.update(name for name in getattr(module, "__all__", ()) if callable(getattr(module, name)))
    assert offered == listed
