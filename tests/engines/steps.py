"""One step of an engine: requests of (rows, tokens), their queries and cache, and the reference's picks."""

import dataclasses
import itertools
import logging
import pkgutil

import torch

from kvsieve import reference
from support.inputs import Batch, make_prefill

K = 48
HEADS = 32
POISON = -7
DECODE = ((1, 1000), (1, 3), (1, K), (1, K + 1), (1, 257))
DRAFTS = ((3, 1000), (3, K + 1), (3, 257))


@dataclasses.dataclass
class Step:
    rows: list[int]
    tokens: list[int]
    batch: Batch
    slots: torch.Tensor
    positions: torch.Tensor

    @property
    def num_rows(self):
        return sum(self.rows)

    @property
    def request_of_row(self):
        return torch.arange(len(self.rows)).repeat_interleave(torch.tensor(self.rows))

    def padded_queries(self, extra_rows):
        """(q, weights) with rows of NaN weights after the real ones."""
        rows = torch.arange(self.num_rows + extra_rows).clamp(max=self.num_rows - 1)
        batch = self.batch.replace(**self.batch.query_rows(rows))
        batch.weights[self.num_rows :] = torch.nan
        return batch.query, batch.weights


def make_step(*requests, k=K, tokens_per_key=1, **keywords):
    """A request's rows are its last tokens, and each sees the keys of the tokens up to its own."""
    rows, tokens = map(list, zip(*requests, strict=True))
    lengths = [[max(end - count + 1 + row, 0) // tokens_per_key for row in range(count)] for count, end in requests]
    batch = make_prefill("cpu", *lengths, heads=HEADS, table_width=16, **keywords)
    positions = torch.empty(sum(rows), k, dtype=torch.int32)
    return Step(rows, tokens, batch, batch.call(reference.index_topk, k, out_positions=positions), positions)


def offsets(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


def assert_picks(got, expected):
    """Rows of `got` past the expected ones are padding, and must be empty."""
    assert got.dtype == torch.int32
    torch.testing.assert_close(got[: len(expected)], expected, rtol=0, atol=0)
    assert (got[len(expected) :] == -1).all()


def pooled_tokens(scores, length, k, pool_size):
    """The tokens of a row's k best full pools and then of its open pool, ascending."""
    full = length // pool_size
    pools = scores[:full].sort(descending=True, stable=True).indices[:k].sort().values
    tokens = (pools[:, None] * pool_size + torch.arange(pool_size)).flatten()
    return torch.cat([tokens, torch.arange(full * pool_size, length)])


def best_blocks(scores, k, block_size, keep):
    """The k blocks of a row's scores that have the highest maximum, or are among its first or last, ascending."""
    maxima = torch.stack([block.max() for block in scores.split(block_size)])
    maxima[: keep[0]] = maxima[max(len(maxima) - keep[1], 0) :] = torch.inf
    return maxima.sort(descending=True, stable=True).indices[:k].sort().values


def grouped_attention(q, keys, values):
    """One row's heads [H, D] over keys and values [n, G, D], in float64."""
    q = q.double().unflatten(0, (keys.shape[1], -1))
    shares = (torch.einsum("ghd,ngd->ghn", q, keys.double()) * q.shape[-1] ** -0.5).softmax(-1)
    return torch.einsum("ghn,ngd->ghd", shares, values.double()).flatten(0, 1)


def error(got, expected):
    """The largest relative error of a vector."""
    return float(((got.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)).max())


def requests_of(call):
    """How many requests of a call have rows, and so how often it reads keys."""
    return int(call.kwargs["q_indptr"].diff().count_nonzero())


def make_model(name, *layers):
    """A model of this class name. A layer that is given as the path of an engine's class is left empty."""
    model = type(name, (torch.nn.ModuleList,), {})()
    for layer in layers:
        if isinstance(layer, str):
            layer = object.__new__(pkgutil.resolve_name(layer))
            torch.nn.Module.__init__(layer)
        model.append(layer)
    return model


def logged(caplog):
    """The level and text of each line about kvsieve."""
    return [(logging.getLevelName(level), text) for _, level, text in caplog.record_tuples if "kvsieve" in text]


def lines(caplog):
    return [text for _, text in logged(caplog)]
