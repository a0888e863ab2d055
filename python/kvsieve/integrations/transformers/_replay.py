"""Records the picks of a run and replays them in another, through hooks on the indexers.

A recording holds, for each layer with an indexer, int32 [B, columns, k]: what the indexer returned for the token in
each column, and then -1. MiniMax-M3's blocks are [B, columns, H, k]. Since rows are kept by column, the two runs may
cut the tokens into any steps.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from kvsieve.integrations._versions import UnsupportedError
from kvsieve.integrations.transformers._blocks import Blocks, packed_first
from kvsieve.integrations.transformers._families import parts
from kvsieve.integrations.transformers._inference import with_cache_named
from kvsieve.integrations.transformers._masks import first_column, seen_tokens
from kvsieve.integrations.transformers._switch import check_module, check_version


class _Step(NamedTuple):
    """One call of an indexer."""

    counts: Tensor
    cache: Any
    picks: Tensor  # [B, rows, at most k], or [B, rows, H, at most k]
    start: int  # the column of the first row


@contextmanager
def record_picks(model: nn.Module) -> Iterator[dict[int, Tensor]]:
    """Gives a dict which, once the block ends, holds each indexer's picks under its layer's number.

    The model may be enabled or untouched. Rows that run again, as after rejected drafts, replace all from there on.

    Raises:
        UnsupportedError: for beam search, a second batch, and a cache whose tokens were not recorded.
    """
    _, indexers = _find("record_picks", model)
    recording: dict[int, Tensor] = {}
    steps: dict[int, list[_Step]] = {layer: [] for layer in indexers}
    with ExitStack() as stack:

        def keep(indexer: Any, step: _Step) -> None:
            _append(steps[indexer.layer_idx], step)
            if step.cache is not None:
                for name in ("reorder_cache", "batch_select_indices"):
                    if name not in vars(step.cache):
                        setattr(step.cache, name, _refuse_reordering)
                        stack.callback(delattr, step.cache, name)

        stack.enter_context(_hooked(indexers, keep))
        yield recording
    for layer, kept in steps.items():
        if kept:
            recording[layer] = _joined(kept, _row_shape(indexers[layer])[-1])


@contextmanager
def replay_picks(model: nn.Module, picks: Mapping[int, Tensor]) -> Iterator[None]:
    """Within the block, the model attends to the `picks` of `record_picks` in place of its own.

    The model may be enabled or untouched. One column past the recording picks for itself: `generate` never runs its
    last token.

    Raises:
        ValueError: if the picks are for other layers, or cannot be those of the tokens that the model gets.
        UnsupportedError: in a backward pass after the block, which may compute layers again without the picks.
    """
    decoder, indexers = _find("replay_picks", model)
    _check_recording(picks, indexers)
    is_open = True

    def check_open(gradient: Tensor) -> None:
        if not is_open:
            raise UnsupportedError("replay_picks: the block has ended, expected the backward pass within it")

    def watch_backward(module: nn.Module, arguments: Any, output: Any) -> None:
        if output[0].requires_grad:
            output[0].register_hook(check_open)

    with _hooked(indexers, partial(_replayed, picks)), decoder.register_forward_hook(watch_backward):
        try:
            yield
        finally:
            is_open = False


def _find(call: str, model: nn.Module) -> tuple[nn.Module, dict[int, Any]]:
    check_module(call, model)
    check_version()
    decoders = [decoder for _, decoder in parts(model, "Model")]
    indexers = {indexer.layer_idx: indexer for _, indexer in parts(model, "Indexer")}
    if len(decoders) != 1 or not indexers:
        raise UnsupportedError(
            f"{call}: {type(model).__name__} holds {len(decoders)} sparse decoders and {len(indexers)} indexers, "
            "expected one decoder with indexers"
        )
    return decoders[0], indexers


def _row_shape(indexer: Any) -> tuple[int, ...]:
    family, _ = next(parts(indexer, "Indexer"))
    return (indexer.num_heads, family.width(indexer)) if hasattr(indexer, "block_size") else (family.width(indexer),)


@contextmanager
def _hooked(indexers: Mapping[int, Any], handle: Callable[[Any, _Step], Tensor | None]) -> Iterator[None]:
    def hook(indexer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> Any:
        names = list(inspect.signature(type(indexer).forward).parameters)[1:]
        given = {**with_cache_named(keywords), **dict(zip(names, arguments, strict=False))}
        counts, has_blocks = given["attention_mask"], isinstance(result, tuple)
        picks = result[0].transpose(1, 2) if has_blocks else result
        new = handle(indexer, _Step(counts, given.get("cache"), picks, first_column(counts, picks.shape[1])))
        return new if new is None or not has_blocks else Blocks(indexer.block_size, counts, new.shape[1]).as_result(new)

    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # code compiled earlier would skip the hooks
        for indexer in indexers.values():
            stack.enter_context(indexer.register_forward_hook(hook, with_kwargs=True))
        yield


def _append(kept: list[_Step], step: _Step) -> None:
    if step.start > 0:
        is_same_batch = bool(kept) and kept[-1].cache is step.cache and len(kept[-1].picks) == len(step.picks)
        if not is_same_batch or step.start > kept[-1].start + kept[-1].picks.shape[1]:
            raise UnsupportedError(
                f"record_picks: the cache holds {step.start} tokens that are not in the recording, expected one "
                "batch from its first token on"
            )
    elif kept and (step.cache is not None or kept[-1].cache is not None):
        # Without a cache, `generate` runs the same batch from its first token in every step.
        raise UnsupportedError("record_picks: a second batch begins, expected a block for each batch")
    while kept and kept[-1].start >= step.start:
        kept.pop()
    if kept:
        kept[-1] = kept[-1]._replace(picks=kept[-1].picks[:, : step.start - kept[-1].start])
    # Each step's counts are as wide as the context, so keeping them would take quadratic memory.
    kept.append(step._replace(counts=step.counts.new_empty(0)))


def _joined(kept: list[_Step], k: int) -> Tensor:
    return torch.cat([nn.functional.pad(step.picks.int(), (0, k - step.picks.shape[-1]), value=-1) for step in kept], 1)


def _refuse_reordering(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("record_picks: the cache's lines are reordered, as in beam search, expected them to stay")


def _check_recording(picks: Mapping[int, Tensor], indexers: Mapping[int, Any]) -> None:
    if not isinstance(picks, Mapping):
        raise TypeError(f"replay_picks: picks has type {type(picks).__name__}, expected the dict of record_picks")
    if picks.keys() != indexers.keys():
        raise ValueError(f"replay_picks: picks has the layers {list(picks)}, expected {list(indexers)}")
    for layer, indexer in indexers.items():
        rows, shape = picks[layer], _row_shape(indexer)
        if not (isinstance(rows, Tensor) and rows.dtype == torch.int32 and rows.shape[2:] == shape):
            sizes = ", ".join(map(str, shape))
            raise ValueError(f"replay_picks: picks[{layer}] is not the expected int32 [batch, tokens, {sizes}]")


def _replayed(picks: Mapping[int, Tensor], indexer: Any, step: _Step) -> Tensor:
    own, recorded, name = step.picks, picks[indexer.layer_idx], f"replay_picks: picks[{indexer.layer_idx}]"
    (lines, rows), width = own.shape[:2], own.shape[-1]
    if len(recorded) != lines or recorded.shape[1] < step.start + rows - 1:
        raise ValueError(
            f"{name} has shape {list(recorded.shape)}, expected {lines} lines of {step.start + rows} tokens"
        )
    chosen = recorded[:, step.start : step.start + rows].to(own)
    chosen = torch.cat(
        [chosen, nn.functional.pad(own[:, chosen.shape[1] :], (0, chosen.shape[-1] - width), value=-1)], 1
    )
    # A line that has ended goes on in `generate`, and is padding afterwards.
    is_padding = (seen_tokens(step.counts, rows)[1] == 0).view(lines, rows, *[1] * (own.ndim - 2))
    chosen, own = packed_first(chosen.masked_fill(is_padding, -1)), own.masked_fill(is_padding, -1)
    is_pick = chosen != -1
    if not (is_pick.equal(_is_seen(chosen, indexer, step.counts)) and is_pick.sum(-1).equal((own >= 0).sum(-1))):
        raise ValueError(f"{name} does not fit the keys that these rows see, expected the recording's padding")
    return chosen[..., :width]


def _is_seen(picks: Tensor, indexer: Any, counts: Tensor) -> Tensor:
    """For each of the picks, whether it names a key or a block that its row sees."""
    if hasattr(indexer, "block_size"):
        return Blocks(indexer.block_size, counts, picks.shape[1]).are_seen(picks)
    first, end = (bound[:, :, None] for bound in seen_tokens(counts, picks.shape[1]))
    if hasattr(indexer, "compress_rate"):
        return (picks >= 0) & (picks < end // int(indexer.compress_rate))
    counts = torch.atleast_2d(counts)
    places = picks.flatten(1) - counts[:1, :1]
    before, after = (counts.gather(1, (places + i).clamp(0, counts.shape[1] - 1)).view_as(picks) for i in (0, 1))
    return (picks >= 0) & (after != before) & (first < after) & (after <= end)
