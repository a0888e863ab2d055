"""Hierarchical caches, with Python's lists and dictionaries."""

import torch
from torch import Tensor

from kvsieve.reference._mla_cache import token_parts

_MAX_LENGTH = 1 << 24
_MAX_SLOTS = 2**31 - 1


def _parts(cache: Tensor, format: str | None) -> tuple[Tensor, ...]:
    """Views [pages, page_size, bytes] that together hold each token."""
    return token_parts(cache, format) if cache.element_size() == 1 else (cache.flatten(2).view(torch.uint8),)


def _num_slots(cache: Tensor) -> int:
    return cache.shape[0] * cache.shape[1]


def copy_mla_tokens(
    cache: Tensor, source: Tensor, slots: Tensor, source_slots: Tensor, *, format: str | None = None
) -> None:
    copied = (slots >= 0) & (slots < _num_slots(cache)) & (source_slots >= 0) & (source_slots < _num_slots(source))
    writes, reads = slots[copied].long().to(cache.device), source_slots[copied].long().to(source.device)
    for written, read in zip(_parts(cache, format), _parts(source, format), strict=True):
        tokens = read[reads // source.shape[1], reads % source.shape[1]]
        written[writes // cache.shape[1], writes % cache.shape[1]] = tokens.to(cache.device)


def remap_slots(slots: Tensor, mapping: Tensor, *, out: Tensor | None = None) -> Tensor:
    padded = torch.cat([mapping.long(), mapping.new_full((1,), -1, dtype=torch.int64)])
    mapped = padded[torch.where((slots >= 0) & (slots < len(mapping)), slots, -1).long()]
    result = torch.where((mapped >= 0) & (mapped < _MAX_SLOTS), mapped, -1).int()
    return result if out is None else out.copy_(result)


def reset_swap_state(state: tuple[Tensor, Tensor], table_rows: Tensor | None = None, *, resident: int = 0) -> None:
    held, order = state
    num_lines, size = order.shape[-2:]
    entries = torch.arange(size, device=order.device)
    for line in range(num_lines) if table_rows is None else table_rows.flatten().tolist():
        if 0 <= line < num_lines:
            held[..., line, :size] = torch.where(entries < resident, entries, -1)
            order[..., line, :] = entries


def _place(wanted: list[int], length: int, held: list[int], order: list[int]) -> tuple[dict[int, int], list[int]]:
    """Returns the entry of each wanted position, and the misses. Updates the order, and drops what is out of date."""
    size, newest = len(order), length - 1
    held[:] = [position if 0 <= position < newest else -1 for position in held]
    if length <= size:
        held[:] = [entry if entry in (position, newest) else -1 for entry, position in enumerate(held)]
        return {position: position for position in wanted}, [p for p in wanted if held[p] != p]

    holders = {position: entry for entry, position in reversed(list(enumerate(held)))} | {newest: size}
    entries = {position: holders[position] for position in wanted if position in holders}
    misses = [position for position in wanted if position not in holders]
    hits = set(entries.values())
    by_age = order if sorted(order) == list(range(size)) else range(size)
    queue = sorted((entry for entry in by_age if entry not in hits), key=lambda entry: held[entry] >= 0)
    victims, spared = queue[: len(misses)], queue[len(misses) :]
    order[:] = spared + victims + [entry for entry in by_age if entry in hits]
    return entries | dict(zip(misses, victims, strict=True)), misses


def swap_in(
    cache: Tensor,
    host_cache: Tensor,
    positions: Tensor,
    seq_lens: Tensor,
    host_table: Tensor,
    buffer_slots: Tensor,
    state: tuple[Tensor, Tensor],
    *,
    table_rows: Tensor | None = None,
    num_rows: Tensor | None = None,
    page_size: int | None = None,
    format: str | None = None,
    out: Tensor | None = None,
    out_sources: Tensor | None = None,
) -> Tensor:
    rows, k = positions.shape[0], positions.shape[-1]
    num_lines, size = state[1].shape
    page_size = page_size or host_cache.shape[1]
    num_slots, num_host_slots = _num_slots(cache), _num_slots(host_cache)
    lines = list(range(rows)) if table_rows is None else table_rows.flatten().tolist()
    real_rows = rows if num_rows is None else int(num_rows.item())
    slots, sources = torch.full((2, rows, k), -1, dtype=torch.int32, device=cache.device)

    served = set()
    for row, (line, length) in enumerate(zip(lines, seq_lens.flatten().tolist(), strict=True)):
        if row >= real_rows or length <= 0 or not 0 <= line < num_lines or line in served:
            continue
        served.add(line)
        length = min(length, _MAX_LENGTH)
        picks, pages, buffer = (t.flatten().tolist() for t in (positions[row], host_table[line], buffer_slots[line]))
        held, order = state[0][line, :size].tolist(), state[1][line].tolist()
        entries, misses = _place([p for p in dict.fromkeys(picks) if 0 <= p < length], length, held, order)

        found = {position: buffer[entry] for position, entry in entries.items() if 0 <= buffer[entry] < num_slots}
        copies = {}
        for position in misses:
            page, offset = divmod(position, page_size)
            source = pages[page] * page_size + offset if page < len(pages) else -1
            if position in found and 0 <= source < num_host_slots:
                copies[position] = source
            else:
                found.pop(position, None)
            held[entries[position]] = position if position in copies else -1

        slots[row] = torch.tensor([found.get(position, -1) for position in picks])
        sources[row] = torch.tensor([copies.pop(position, -1) for position in picks])
        state[0][line, :size], state[1][line] = torch.tensor(held), torch.tensor(order)

    copy_mla_tokens(cache, host_cache, slots, sources, format=format)
    if out_sources is not None:
        out_sources.copy_(sources)
    return slots if out is None else out.copy_(slots)
