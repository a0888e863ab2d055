"""What the benchmark's tests share."""

from types import SimpleNamespace

import torch

from kvsieve.bench.contenders import CONTENDERS

CPU = torch.device("cpu")
L2_BYTES = 50 << 20  # of an H100


def assume_h100_l2(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=L2_BYTES))


def result_of(name, batch):
    return CONTENDERS[name].prepare(batch)[""](batch.layers[-1])


def kth(scores):
    return scores.topk(256).values[-1]


WHAT_MAKES_IT_HARD = {
    "last-bits": lambda scores: scores.max() - scores.min() < 2**-15 and len(scores.unique()) == 255,
    "last-4-bits": lambda scores: scores.max() - scores.min() < 2**-19 and len(scores.unique()) == 15,
    "equal": lambda scores: len(scores.unique()) == 1,
    "mostly-zero": lambda scores: 0.98 < (scores == 0).float().mean() < 1 and kth(scores) == 0,
    "huge": lambda scores: scores.min() > 65504,
    "tiny": lambda scores: 0 < scores.abs().max() < 6e-8,
    "negative": lambda scores: scores.max() < 0,
    "signed-zeros": lambda scores: (scores == 0).all() and 0.4 < scores.signbit().float().mean() < 0.6,
    "subnormal": lambda scores: 0 < scores.abs().max() < torch.finfo(torch.float32).tiny,
    "non-finite": lambda scores: scores.isnan().any() and scores.isposinf().any() and scores.isneginf().any(),
    "few-pickable": lambda scores: 0 < scores.isfinite().sum() < 256,
    "rising": lambda scores: (scores.diff() > 0).all(),
    "falling": lambda scores: (scores.diff() < 0).all(),
    "clustered": lambda scores: ((scores >= kth(scores)).nonzero().flatten().diff() == 1).all(),
    "40-clusters": lambda scores: ((scores > 8).nonzero().flatten().diff() > 1).sum() in (39, 40),
    "recency": lambda scores: scores[-1000:].mean() > scores[:1000].mean() + 2 and (scores.diff() < 0).any(),
}
