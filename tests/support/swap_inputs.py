"""The tensors of a hierarchical cache, and the comparison of `swap_in` with the reference."""

import dataclasses

import torch

import kvsieve
from kvsieve import reference
from support.checks import assert_same, poisoned
from support.inputs import seeded

# A token's dtype and its last dimension.
FORMATS = {
    "bf16": (torch.bfloat16, 576),
    "f16": (torch.float16, 512),
    "v32": (torch.uint8, 656),
    "v4": (torch.uint8, 584),
    "v41": (torch.uint8, 528),
    "v41_fp4": (torch.uint8, 288),
    "v41_new": (torch.uint8, 528),
    "v41_fp4_new": (torch.uint8, 288),
    "narrow": (torch.bfloat16, 8),
    "wide": (torch.bfloat16, 1608),
}


def placed(tensor, device, pinned=False):
    """A copy of a CPU tensor with the same strides, gaps included. With `pinned` it stays on the host."""
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    memory = memory.pin_memory() if pinned and device.type == "cuda" else memory.to(device, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def random_cache(format, num_slots, page_size, seed=0):
    """Random bytes on the CPU, with padding between the pages."""
    dtype, width = FORMATS[format]
    pages, page_bytes = -(-num_slots // page_size), (page_size * width * dtype.itemsize + 31) // 16 * 16
    words = torch.randint(-(2**62), 2**62, (pages * page_bytes // 8,), generator=seeded("cpu", seed))
    return words.view(dtype).as_strided((pages, page_size, 1, width), (page_bytes // dtype.itemsize, width, width, 1))


def assert_same_memory(got, expected, what):
    """All the bytes under two tensors, so also those in their gaps."""
    __tracebackhide__ = True
    got, expected = (
        torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).cpu()
        for tensor in (got, expected)
    )
    assert torch.equal(got, expected), f"{what}: byte {(got != expected).nonzero()[0].item()} is the first to differ"


def padded(rows, k=None):
    """Lists of picks as a matrix, filled up with -1."""
    k = k or max(map(len, rows))
    return torch.tensor([[*row, *[-1] * (k - len(row))] for row in rows], dtype=torch.int64)


@dataclasses.dataclass
class Tiers:
    cache: torch.Tensor
    host_cache: torch.Tensor
    host_table: torch.Tensor
    buffer_slots: torch.Tensor
    held: torch.Tensor
    order: torch.Tensor
    page_size: int | None = None
    format: str | None = None

    @property
    def state(self):
        return kvsieve.SwapState(self.held, self.order)

    def to(self, device):
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        copies = {name: placed(tensor, device, pinned=name == "host_cache") for name, tensor in tensors.items()}
        return dataclasses.replace(self, **copies)

    def swap(self, positions, seq_lens, function=kvsieve.swap_in, **keywords):
        tables = (self.host_table, self.buffer_slots, self.state)
        return function(
            self.cache,
            self.host_cache,
            positions,
            seq_lens,
            *tables,
            page_size=self.page_size,
            format=self.format,
            **keywords,
        )

    def host_slots(self, lines, positions):
        size = self.page_size or self.host_cache.shape[1]
        return self.host_table[lines, positions // size] * size + positions % size

    def fill_held_entries(self):
        """Makes the buffers hold what `held` says, wherever it and the tables lead to a token."""
        size, buffer_size = self.page_size or self.host_cache.shape[1], self.order.shape[1]
        held = self.held[:, :buffer_size].long()
        is_held = (held >= 0) & (held // size < self.host_table.shape[1])
        pages = self.host_table.long().gather(1, held // size * is_held).clamp(-1, 2**31)
        sources = (pages * size + held % size).masked_fill(~is_held, -1)
        reference.copy_mla_tokens(
            self.cache, self.host_cache, self.buffer_slots[:, :buffer_size], sources, format=self.format
        )


def make_tiers(lines=1, size=4, context=64, format="narrow", page_sizes=(4, 8), slot_table=False, seed=0):
    """Empty buffers and shuffled pages, on the CPU. `slot_table` gives SGLang's table and its padded lines."""
    generator = seeded("cpu", seed)
    page_size, host_page_size = page_sizes
    pages, width = -(-context // host_page_size), size + (3 if slot_table else 1)
    table = torch.randperm(lines * pages, generator=generator, dtype=torch.int32).view(lines, pages)
    if slot_table:
        table = (table[:, :, None] * host_page_size + torch.arange(host_page_size)).flatten(1)
    return Tiers(
        random_cache(format, lines * width, page_size, seed),
        random_cache(format, lines * pages * host_page_size, host_page_size, seed + 1),
        table,
        torch.randperm(lines * width, generator=generator, dtype=torch.int32).view(lines, width),
        torch.full((lines, width if slot_table else size), -1, dtype=torch.int32),
        torch.arange(size, dtype=torch.int16).repeat(lines, 1),
        1 if slot_table else None,
        format if format.startswith("v41") else None,
    )


class Twins:
    """The same tiers on a back end and under the reference, which every step compares."""

    def __init__(self, backend, tiers):
        self.device, self.expected, self.got = backend.device, tiers, tiers.to(backend.device)

    def step(self, positions, seq_lens, what="swap_in", run=None, **options):
        """Takes lists or CPU tensors, and returns the slots and their sources. `run` stands in for `Tiers.swap`."""
        __tracebackhide__ = True
        inputs = {"positions": padded(positions) if isinstance(positions, list) else positions, "seq_lens": seq_lens}
        inputs = {name: torch.as_tensor(value) for name, value in (inputs | options).items()}
        shape = (len(positions), inputs["positions"].shape[-1])
        out, sources, expected_sources = (poisoned(d, *shape, dtype=torch.int32) for d in (self.device,) * 2 + ("cpu",))
        on_device = {name: placed(tensor, self.device) for name, tensor in inputs.items()}
        (run or self.got.swap)(**on_device, out=out, out_sources=sources)
        expected = self.expected.swap(**inputs, function=reference.swap_in, out_sources=expected_sources)
        assert_same(out.cpu(), expected, f"{what}: slots")
        assert_same(sources.cpu(), expected_sources, f"{what}: sources")
        self.compare(what)
        return expected, expected_sources

    def compare(self, what):
        __tracebackhide__ = True
        assert_same(self.got.held.cpu(), self.expected.held, f"{what}: held")
        assert_same(self.got.order.cpu(), self.expected.order, f"{what}: order")
        assert_same_memory(self.got.cache, self.expected.cache, f"{what}: cache")

    def misses(self, picks, length):
        """A step of one row, and the positions that it copied."""
        __tracebackhide__ = True
        _, sources = self.step([picks], [length])
        return [pick for pick, source in zip(picks, sources[0].tolist(), strict=True) if source >= 0]

    def reset(self, lines, resident=0):
        kvsieve.reset_swap_state(self.got.state, torch.tensor(lines, device=self.device), resident=resident)
        reference.reset_swap_state(self.expected.state, torch.tensor(lines), resident=resident)
        tiers, positions = self.expected, torch.arange(resident)
        for line in lines if resident else ():  # as a prefill would have
            self.copy_to_both(
                "cache", tiers.host_cache, tiers.buffer_slots[line, :resident], tiers.host_slots(line, positions)
            )

    def copy_to_both(self, name, source, slots, source_slots):
        """Writes tokens of a CPU cache into `cache` or `host_cache`, as an engine would."""
        for tiers in (self.expected, self.got):
            reference.copy_mla_tokens(getattr(tiers, name), source, slots, source_slots)
