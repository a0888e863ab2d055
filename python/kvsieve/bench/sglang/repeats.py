"""Sends an engine one prompt in several ways, and compares its answers."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from .clients import Client, Prompt
from .judge import Finding, relative_error
from .setups import CHUNK

FINDINGS = REPEATS, PREFIX_CACHE, GRAPHS = ("repeats", "prefix cache", "graphs")

_RUNS, _TOKENS = 3, 16
_WATCHED = list(range(256))  # tokens whose log-probabilities stand for all
# Another way to a token may round differently, which moves picks in later layers. Attending elsewhere moves far more.
_MOST_DRIFT = 0.25


class _Answer(NamedTuple):
    chosen: list[tuple[float, int]]  # log-probabilities and tokens
    watched: list[list[float]]  # for each of those
    cached_tokens: int


def _answer(client: Client, prompt: Prompt) -> _Answer:
    (facts,) = client.generate([prompt], _TOKENS, return_logprob=True, token_ids_logprob=_WATCHED)
    chosen = [(entry[0], entry[1]) for entry in facts["output_token_logprobs"]]
    watched = [[entry[0] for entry in step] for step in facts["output_token_ids_logprobs"]]
    return _Answer(chosen, watched, facts["cached_tokens"])


def _fresh_answer(client: Client, prompt: Prompt) -> _Answer:
    client.flush()
    return _answer(client, prompt)


def _drift(what: str, answer: _Answer, expected: _Answer, step: int) -> Finding:
    """Only one step counts, since a random model turns any difference into other tokens."""
    if answer[:2] == expected[:2]:
        return Finding(f"{what}: the same bits", True)
    rows = torch.tensor([answer.watched[step], expected.watched[step]])
    error = relative_error(*(rows - rows.mean(1, keepdim=True)))
    return Finding(f"{what}: the logits of token {step + 1} differ by {error:.2%}", error <= _MOST_DRIFT)


def compare_runs(client: Client) -> Iterator[tuple[str, Finding]]:
    prompt = client.prompt(CHUNK * 3 // 2 + 37)
    first, *others = (_fresh_answer(client, prompt) for _ in range(_RUNS))
    same = sum(other == first for other in others) + 1
    words = f"{same} of {_RUNS} runs give the first one's {_TOKENS} tokens and log-probabilities, bit for bit"
    yield REPEATS, Finding(words, same == _RUNS)

    hit = _answer(client, prompt)
    finding = _drift(f"with {hit.cached_tokens:,} of {len(prompt):,} tokens cached", hit, others[-1], 0)
    yield PREFIX_CACHE, finding._replace(passed=finding.passed and hit.cached_tokens > 0)

    client.ask("eager")
    try:
        eager = _fresh_answer(client, prompt)
    finally:
        client.ask()
    yield GRAPHS, _drift("against decode without graphs", first, eager, 1)
