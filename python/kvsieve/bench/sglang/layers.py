"""Runs each attention module of a step twice, with the plug-in and with SGLang's own kernels, and compares the two.

The plug-in goes first, so nothing that it fails to store is there already. SGLang's indexer then picks for itself, but
its attention is given the plug-in's picks. The model goes on with the plug-in's result.
"""

import contextlib
import functools
import pkgutil
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any
from unittest import mock

import torch
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.model_executor.forward_context import get_attn_backend, get_token_to_kv_pool
from sglang.srt.runtime_context import get_forward
from torch import Tensor, nn

from kvsieve.integrations.sglang._hooks import stock_kernels

from .judge import Finding, Request, Tally, read_index_keys, read_latents
from .methods import METHODS, Compare

_PAGE = 64  # of the indexer's cache

Forward = Callable[[], Any]


@contextlib.contextmanager
def _spying(owner: Any, *names: str) -> Iterator[list[tuple[tuple[Any, ...], Any]]]:
    """Collects the positional arguments and the result of each call of these methods."""
    calls = []

    def spy(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        calls.append((arguments, method(*arguments, **keywords)))
        return calls[-1][1]

    with contextlib.ExitStack() as patches:
        for name in names:
            patches.enter_context(mock.patch.object(owner, name, functools.partial(spy, getattr(owner, name))))
        yield calls


@contextlib.contextmanager
def _stock_step(batch: Any) -> Iterator[Any]:
    backend = get_attn_backend()
    try:
        with stock_kernels():
            backend.init_forward_metadata(batch)
            yield backend
    finally:
        backend.init_forward_metadata(batch)


def _requests(batch: Any, table: Tensor, lengths: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each request's rows and the slots of its keys. The table has a line for each request, or for each row."""
    counts = [len(lengths) // batch.batch_size] * batch.batch_size
    if batch.forward_mode.is_extend_without_speculative():
        counts = batch.extend_seq_lens_cpu
    for index, (first, end) in enumerate(pairwise([0, *accumulate(counts)])):
        positions = torch.arange(int(lengths[first:end].max()), device=table.device)
        line = table[index if len(table) == batch.batch_size else end - 1].long()
        yield slice(first, end), line[positions // _PAGE] * _PAGE + positions % _PAGE


def _compare_dsa_picks(
    tally: Tally, cache: Tensor, selection: tuple[Any, ...], picks: Tensor, stock_picks: Tensor
) -> None:
    batch, _, q, weights, metadata = selection
    lengths = metadata.get_seqlens_expanded()
    for rows, slots in _requests(batch, metadata.get_page_table_64(), lengths):
        names = torch.arange(len(slots), device=slots.device)
        if not metadata.force_unfused_topk:
            is_paged = metadata.topk_transform_method == TopkTransformMethod.PAGED
            names = slots if is_paged else names + metadata.attn_metadata.topk_indices_offset[rows.start]
        request = Request(q[rows], weights[rows].flatten(1), lengths[rows], read_index_keys(cache, slots), names)
        tally.add_picks(request, picks[rows], stock_picks[rows])


def _compare_dsa(tally: Tally, layer: Any, forward: Forward, batch: Any) -> Any:
    """DeepSeek-V3.2 and GLM-5. Both sides store the step's tokens into the same slots."""
    inputs, pool, slots = get_forward().attn_inputs, get_token_to_kv_pool(), batch.out_cache_loc
    projected, shares_picks = inputs.fetch_qkv_latent(), layer.next_skip_topk
    indexer = getattr(layer, "indexer", None)

    def run(**attributes: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs.qkv_latent_ = projected.clone()  # RoPE turns it in place
        # A layer returns its picks if the next one will reuse them.
        with mock.patch.multiple(layer, next_skip_topk=True, **attributes), _spying(layer.o_proj, "forward") as calls:
            result = forward()
        output, picks = result if isinstance(result, tuple) else (result, None)
        return calls[0][0][0], output, picks

    def stored() -> dict[str, Tensor]:
        tokens = {"latents": read_latents(pool.get_key_buffer(layer.layer_id), slots)}
        if indexer is not None:
            tokens["index keys"] = read_index_keys(pool.get_index_k_with_scale_buffer(layer.layer_id), slots)
        return tokens

    heads, output, picks = run()
    if picks is None:  # prompts so short that the engine attends to them densely
        return output
    our_tokens, given = stored(), {"run_mla_indexer": lambda *_, **__: picks}
    with _stock_step(batch):
        # First on the very bytes that the plug-in attended to, and then with SGLang's store and indexer.
        stock_heads, stock_output, _ = run(save_kv_cache=False, **given)
        with _spying(indexer, *(() if indexer is None else ("_get_topk_paged", "_get_topk_ragged"))) as selections:
            run()
        for selection, stock_picks in selections:
            _compare_dsa_picks(tally, pool.get_index_k_with_scale_buffer(layer.layer_id), selection, picks, stock_picks)
    for name, tokens in stored().items():
        tally.add_values(name, our_tokens[name], tokens)
    tally.add_values("heads", heads, stock_heads)
    tally.add_values("output", output, stock_output)
    tally.rows += len(output)
    return output if shares_picks is None else (output, picks if shares_picks else None)


def _compare_v4_picks(tally: Tally, indexer: Any, batch: Any, queries: tuple[Tensor, Tensor], picks: Tensor) -> None:
    """Then leaves the plug-in's picks in the place of SGLang's."""
    metadata = get_attn_backend().forward_metadata
    core, lengths = metadata.core_metadata, metadata.indexer_metadata.compressed_seq_lens.flatten()
    cache, (q, weights) = get_token_to_kv_pool().get_index_k_with_scale_buffer(indexer.layer_id), queries
    for rows, slots in _requests(batch, metadata.indexer_metadata.page_table, lengths):
        request = Request(q[rows], weights[rows].flatten(1), lengths[rows], read_index_keys(cache, slots), slots)
        tally.add_picks(request, picks[rows], core.c4_sparse_page_indices[rows])
        if core.c4_sparse_raw_indices is not None:
            positions = slots.new_full((len(cache) * _PAGE + 1,), -1)  # by slot, and the last for a pick of -1
            positions[slots] = torch.arange(len(slots), device=slots.device)
            core.c4_sparse_raw_indices[rows] = positions[picks[rows].long()]
    core.c4_sparse_page_indices.copy_(picks)


def _compare_v4(tally: Tally, layer: Any, forward: Forward, batch: Any) -> Any:
    """The compressors are SGLang's on both sides. They have a state, so they run only once."""
    with _spying(layer, "_project_wo_a") as calls:
        output = forward()
    idle: dict[str, Any] = dict.fromkeys(
        ("forward_core_compressor", "forward_indexer_compressor"), lambda *_, **__: None
    )
    with contextlib.ExitStack() as stock:
        if (indexer := layer.indexer) is not None:
            picks, select = get_attn_backend().forward_metadata.core_metadata.c4_sparse_page_indices, indexer.forward

            def select_and_compare(*arguments: Any, **keywords: Any) -> None:
                with _spying(indexer, "compute_q") as prepared:
                    select(*arguments, **keywords)
                _compare_v4_picks(tally, indexer, batch, prepared[0][1], picks)

            stock.enter_context(mock.patch.object(indexer, "forward", select_and_compare))
        stock.enter_context(mock.patch.multiple(stock.enter_context(_stock_step(batch)), **idle))
        stock_calls = stock.enter_context(_spying(layer, "_project_wo_a"))
        stock_output = forward()
    tally.add_values("heads", calls[0][0][0], stock_calls[0][0][0])
    tally.add_values("output", output, stock_output)
    tally.rows += len(output)
    return output


_COMPARE = {"DeepseekV2AttentionMLA": _compare_dsa, "MQALayer": _compare_v4}


def _kind(mode: Any, is_draft: bool) -> str:
    if mode.is_target_verify():
        return "verify"
    if mode.is_draft_extend_v2():
        return "draft extend"
    return ("draft " if is_draft else "") + ("decode" if mode.is_decode() else "prefill")


class Comparison:
    def __init__(self) -> None:
        self._tallies: dict[str, Tally] = defaultdict(Tally)
        self._errors: dict[str, Finding] = {}
        self._kind = ""  # of the step under way, for methods that are not told

    @contextlib.contextmanager
    def watching(self, model: nn.Module, is_draft: bool) -> Iterator[None]:
        methods = next((METHODS[name] for part in model.modules() if (name := type(part).__name__) in METHODS), None)
        with contextlib.ExitStack() as patches:
            if methods:
                patches.enter_context(mock.patch.object(model, "forward", functools.partial(self._step, model.forward)))
                for path, name, compare in methods:
                    owner = pkgutil.resolve_name(path)
                    patches.enter_context(mock.patch.object(owner, name, self._compared(getattr(owner, name), compare)))
            for layer in () if methods else model.modules():
                if type(layer).__name__ in _COMPARE:
                    compared = functools.partial(self._forward, layer, layer.forward, is_draft)
                    patches.enter_context(mock.patch.object(layer, "forward", compared))
            yield

    def _forward(self, layer: Any, forward: Callable[..., Any], is_draft: bool, /, **arguments: Any) -> Any:
        batch, run = arguments["forward_batch"], functools.partial(forward, **arguments)
        compare = _COMPARE[type(layer).__name__]
        return self._attempt(_kind(batch.forward_mode, is_draft), lambda tally: compare(tally, layer, run, batch), run)

    def _step(self, forward: Callable[..., Any], tokens: Tensor, positions: Tensor, batch: Any, **others: Any) -> Any:
        self._kind = _kind(batch.forward_mode, is_draft=False)
        return forward(tokens, positions, batch, **others)

    def _compared(self, method: Callable[..., Any], compare: Compare) -> Callable[..., Any]:
        def compared(*arguments: Any, **keywords: Any) -> Any:
            run = functools.partial(method, *arguments, **keywords)
            return self._attempt(self._kind, lambda tally: compare(tally, method, *arguments, **keywords), run)

        return compared

    def _attempt(self, kind: str, compare: Callable[[Tally], Any], run: Forward) -> Any:
        try:
            return compare(self._tallies[kind])
        except Exception as error:  # the engine would end, and with it what was found in other kinds of step
            traceback.print_exc()
            self._errors[f"{kind} comparison"] = Finding(f"{type(error).__name__}: {error}", False)
            return run()

    def findings(self) -> dict[str, Finding]:
        tallies = {kind: tally for kind, tally in self._tallies.items() if tally.rows}
        found = {f"{kind} {what}": finding for kind, tally in tallies.items() for what, finding in tally.findings()}
        return found | self._errors
