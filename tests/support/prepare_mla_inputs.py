"""Inputs of prepare_mla, and comparisons of what it writes with the reference's."""

import dataclasses
import functools

import pytest
import torch
from torch import Tensor

import kvsieve
from kvsieve import reference
from kvsieve.reference._mla_cache import read_packed
from support.attention_inputs import LATENT, ROPE, running_sums
from support.inputs import seeded
from support.prepare_inputs import UNWRITTEN, assert_near, assert_same_bytes, indices, slots_of, table_on
from support.sparse_inputs import FORMATS, split

# Beside attention's formats, a pair of tensors for the latent and the rope values.
TARGETS = {**FORMATS, "bf16_pair": FORMATS["bf16"], "f16_pair": FORMATS["f16"]}
EVERY_TARGET = pytest.mark.parametrize("format", TARGETS)
EVERY_TARGET_LAYOUT = pytest.mark.parametrize("format", ["bf16", "f16_512", "bf16_pair", "v32", "v4", "v41_new"])
REQUESTS = [(0, 9), (70, 1), (0, 0), (29, 23)]  # (first position, rows)


@dataclasses.dataclass
class MlaStep:
    """The arguments of `prepare_mla`."""

    q_pe: Tensor
    cache: Tensor | tuple[Tensor, Tensor]
    ckv: Tensor
    kpe: Tensor | None
    positions: Tensor
    block_table: Tensor | None
    norm: kvsieve.Norm | None
    table: Tensor
    interleaved: bool
    q_indptr: Tensor | None
    power_of_two_scales: bool
    table_rows: Tensor | None = None
    slots: Tensor | None = None
    format: str | None = None

    replace = dataclasses.replace

    @property
    def caches(self):
        return self.cache if isinstance(self.cache, tuple) else (self.cache,)

    def with_caches(self, convert):
        caches = tuple(map(convert, self.caches))
        return self.replace(cache=caches if len(caches) > 1 else caches[0])

    def copy(self):
        """With a cache of its own."""
        return self.with_caches(
            lambda cache: torch.empty_strided(
                cache.shape, cache.stride(), dtype=cache.dtype, device=cache.device
            ).copy_(cache)
        )

    def by_slots(self):
        slots = slots_of(self.positions, self.block_table, self.q_indptr, self.caches[0].shape[1])
        return self.replace(block_table=None, q_indptr=None, slots=slots)

    def run(self, module=kvsieve, **keywords):
        return module.prepare_mla(**{name: getattr(self, name) for name in MlaStep.__annotations__} | keywords)

    def tokens(self):
        """Float64 [slots, 576 or 512]."""
        if self.caches[0].element_size() > 1:
            return torch.cat([cache.flatten(2).double() for cache in self.caches], dim=2).flatten(0, 1)
        pages, page_size = self.cache.shape[:2]
        slots = torch.arange(pages * page_size, device=self.cache.device)
        return read_packed(self.cache, slots // page_size, slots % page_size, self.format)


def make_mla_step(
    device,
    requests=REQUESTS,
    *,
    format="v32",
    heads=3,
    dtype=torch.bfloat16,
    norm_dtype=torch.bfloat16,
    page_size=6,
    interleaved=True,
    seed=0,
):
    """The same values on every device, on shuffled pages. A token's groups of 64 values differ in size."""
    spec, generator = TARGETS[format], seeded("cpu", seed)
    normal = functools.partial(torch.randn, generator=generator)
    positions = [position for first, count in requests for position in range(first, first + count)]
    rows, width = len(positions), max(positions, default=0) // page_size + 1
    pages = torch.randperm(len(requests) * width + 1, generator=generator).int().to(device)
    tokens = (normal(rows, spec.dim // 64, 64) + 0.5) * normal(rows, spec.dim // 64, 1).exp()

    def halves(dim):
        return torch.full((len(pages), page_size, 2 * dim), UNWRITTEN, dtype=torch.uint8, device=device).view(
            spec.dtype
        )

    if spec.packing:
        cache = kvsieve.new_mla_cache(len(pages), page_size, format=spec.packing, device=device).fill_(UNWRITTEN)
    else:
        cache = (halves(LATENT), halves(ROPE)) if format.endswith("pair") else halves(spec.dim)
    ckv, kpe = split(tokens.flatten(1).to(dtype).to(device))
    return MlaStep(
        q_pe=normal(rows, heads, ROPE).to(dtype).to(device),
        cache=cache,
        ckv=ckv,
        kpe=kpe,
        positions=indices(device, positions),
        block_table=pages[1:].view(len(requests), width),
        norm=norm_dtype and kvsieve.Norm((1 + normal(LATENT) / 4).to(norm_dtype).to(device), eps=0.01),
        table=table_on(device),
        interleaved=interleaved,
        q_indptr=indices(device, running_sums(count for _, count in requests)),
        power_of_two_scales=format == "v32_pow2",
        format=spec.told,
    )


def assert_same_caches(got, expected):
    """Of two steps."""
    __tracebackhide__ = True
    for cache, other in zip(got.caches, expected.caches, strict=True):
        assert_same_bytes(cache, other, "cache")


def assert_rounded(got, exact, dtype):
    """Float32's errors may move a value to its neighbour in `dtype`."""
    __tracebackhide__ = True
    errors = (got.double() - exact).abs()
    allowed = torch.finfo(dtype).eps * exact.abs() + 5e-7 * exact.abs().amax(dim=-1, keepdim=True)
    assert (errors <= allowed).all(), f"values {(~(errors <= allowed)).nonzero()[:8].tolist()} are wrong"


def check_mla_step(step):
    """Runs it on a blank cache, compares all that it writes with the reference, and returns the tokens stored."""
    __tracebackhide__ = True
    blank, expected = step.tokens(), step.copy()
    rotated = step.run()
    assert (rotated.shape, rotated.dtype) == (step.q_pe.shape, step.q_pe.dtype)
    assert_rounded(rotated, expected.run(reference), rotated.dtype)

    got, wanted = step.tokens(), expected.tokens()
    is_written = (wanted != blank).any(dim=1)
    assert torch.equal(got[~is_written], blank[~is_written]), "a slot that has no token was written"
    got, wanted = got[is_written], wanted[is_written]
    if step.format:
        group, codes = (16, "fp4") if "fp4" in step.format else (32, "fp8")
        assert_near(got.reshape(-1, group), wanted.reshape(-1, group), codes, "tokens")
    elif step.caches[0].element_size() == 1:
        group = 64 if step.kpe is None else 128  # the values that share a scale
        assert_near(got[:, :-ROPE].reshape(-1, group), wanted[:, :-ROPE].reshape(-1, group), "fp8", "tokens")
        assert_rounded(got[:, -ROPE:], wanted[:, -ROPE:], torch.bfloat16)
    else:
        assert_rounded(got, wanted, step.caches[0].dtype)
    return int(is_written.sum())
