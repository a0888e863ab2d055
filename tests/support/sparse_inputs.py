"""Batches for sparse_mla_attention."""

import dataclasses

import pytest
import torch
from torch import Tensor

import kvsieve
from support.attention_inputs import LATENT, ROPE, SM_SCALE, AttentionBatch
from support.inputs import seeded


@dataclasses.dataclass(frozen=True)
class Format:
    dtype: torch.dtype = torch.bfloat16
    has_rope: bool = True
    packing: str | None = None  # as new_mla_cache calls it
    power_of_two_scales: bool = True
    beside: str | None = None  # the format of a second cache, if it has another

    @property
    def dim(self):
        return LATENT + ROPE * self.has_rope

    @property
    def told(self):
        """The `format=` that calls need."""
        return self.packing if self.beside else None


FORMATS = {
    "bf16": Format(),
    "f16": Format(torch.float16),
    "bf16_512": Format(has_rope=False),
    "f16_512": Format(torch.float16, has_rope=False),
    "v32": Format(packing="v32", power_of_two_scales=False),
    "v32_pow2": Format(packing="v32"),
    "v4": Format(packing="v4", has_rope=False),
    "v41": Format(packing="v41", has_rope=False, beside="v41_fp4"),
    "v41_fp4": Format(packing="v41_fp4", has_rope=False, beside="v41_new"),
    "v41_new": Format(packing="v41_new", has_rope=False, beside="v41_new"),
    "v41_fp4_new": Format(packing="v41_fp4_new", has_rope=False, beside="v41_new"),
}
V41_FORMATS = [name for name, spec in FORMATS.items() if spec.told]
EVERY_FORMAT = pytest.mark.parametrize("format", FORMATS)
EVERY_LAYOUT = pytest.mark.parametrize("format", ["bf16", "f16_512", "v32", "v4", "v41"])
# Their keys are exact in the queries' dtype, so no back end rounds them.
EXACT_FORMATS = pytest.mark.parametrize("format", ["bf16", "f16", "bf16_512", "v32_pow2", "v4", "v41_new"])

# A GPU has one kernel for few heads and one for many.
FEW_OR_MANY_HEADS = pytest.mark.parametrize("heads", [6, pytest.param(72, marks=pytest.mark.gpu)])

OPTIONS = ("counts", "sink", "extra")
NAN_BYTE = 0xFF  # NaN as a value or a scale of every format
SPARE_STEP = 5  # a slot that is a multiple of this holds no token


@dataclasses.dataclass(repr=False)
class SparseBatch(AttentionBatch):
    CALL = "sparse_mla_attention"

    format: str
    q_nope: Tensor
    q_pe: Tensor | None
    ckv: Tensor
    kpe: Tensor | None
    slots: Tensor
    sm_scale: float = SM_SCALE
    slot_counts: Tensor | None = None
    sink: Tensor | None = None
    extra_ckv: Tensor | None = None
    extra_kpe: Tensor | None = None
    extra_slots: Tensor | None = None
    extra_slot_counts: Tensor | None = None

    def __repr__(self):
        shapes = {name: list(value.shape) for name, value in self.tensors.items()}
        return f"SparseBatch({self.format}, {shapes})"

    @property
    def arguments(self):
        spec = FORMATS[self.format]
        return vars(self) | {"format": spec.told, "extra_format": None if self.extra_ckv is None else spec.beside}

    @property
    def tensors(self):
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def has_rounded_keys(self):
        rows, heads, _ = self.q_nope.shape
        may_unpack = kvsieve.backend(self.device) == "hopper" and heads > 32 and rows >= 512
        return may_unpack and not FORMATS[self.format].power_of_two_scales

    @property
    def num_slots(self):
        return self.ckv.shape[0] * self.ckv.shape[1]

    def converted(self, names, convert):
        return self.replace(**{name: convert(value) for name, value in self.tensors.items() if name in names})

    def with_indices(self, convert):
        return self.converted(("slots", "slot_counts", "extra_slots", "extra_slot_counts"), convert)

    def with_queries(self, convert):
        return self.converted(("q_nope", "q_pe"), convert)

    def rows(self, rows):
        return self.with_queries(lambda q: q[rows]).with_indices(lambda indices: indices[rows])

    def store(self, tokens, slots):
        """Writes tokens [n, 576 or 512] to the first cache."""
        store(self.format, self.ckv, self.kpe, tokens, slots)


def normal(device, *shape, seed=0):
    return torch.randn(shape, generator=seeded(device, seed), device=device)


def split(vectors):
    """Views of the latent values and of the rope values, if there are any."""
    return vectors[..., :LATENT], vectors[..., LATENT:] if vectors.shape[-1] > LATENT else None


def store(format, ckv, kpe, tokens, slots):
    if (spec := FORMATS[format]).packing:
        kvsieve.store_mla_tokens(
            ckv, *split(tokens), slots, power_of_two_scales=spec.power_of_two_scales, format=spec.told
        )
        return
    pages, offsets = slots // ckv.shape[1], slots % ckv.shape[1]
    for part, values in zip((ckv, kpe), split(tokens), strict=True):
        if part is not None:
            part[pages, offsets] = values.to(part.dtype)


def make_cache(device, format, num_slots, page_size, unseen=NAN_BYTE, seed=0):
    """Returns (ckv, kpe) with normal tokens in at least so many slots. Every byte of a spare slot is `unseen`."""
    spec, num_pages = FORMATS[format], -(-num_slots // page_size)
    if spec.packing:
        ckv, kpe = kvsieve.new_mla_cache(num_pages, page_size, format=spec.packing, device=device).fill_(unseen), None
    else:
        memory = torch.full((num_pages, page_size, 2 * spec.dim), unseen, dtype=torch.uint8, device=device)
        ckv, kpe = split(memory.view(spec.dtype))
    slots = torch.arange(num_pages * page_size, device=device)
    slots = slots[slots % SPARE_STEP != 0]
    store(format, ckv, kpe, normal(device, len(slots), spec.dim, seed=seed), slots)
    return ckv, kpe


def draw_slots(cache, rows, k, holes=0.1, seed=0):
    """int32 [rows, k] of slots that hold tokens, with repeats, and -1 for a share of `holes`."""
    device, generator = cache.device, seeded(cache.device, seed)
    runs = torch.randint(cache.shape[0] * cache.shape[1] // SPARE_STEP, (rows, k), generator=generator, device=device)
    slots = runs * SPARE_STEP + torch.randint(1, SPARE_STEP, (rows, k), generator=generator, device=device)
    return slots.masked_fill_(torch.rand(rows, k, generator=generator, device=device) < holes, -1).int()


def draw_counts(slots, seed=0):
    """Counts for the rows, the first of which is full. The entries past a count become slot 0, which is spare."""
    rows, k = slots.shape
    counts = torch.randint(k + 1, (rows,), generator=seeded(slots.device, seed), device=slots.device, dtype=torch.int32)
    counts[:1] = k
    slots.masked_fill_(torch.arange(k, device=slots.device) >= counts[:, None], 0)
    return counts


def make_sparse_batch(
    device,
    rows,
    k,
    *,
    format="bf16",
    heads=16,
    page_size=16,
    options=(),
    extra_k=70,
    holes=0.1,
    unseen=NAN_BYTE,
    seed=0,
):
    """Normal queries over a cache from make_cache. `options` are some of OPTIONS."""
    spec, num_slots = FORMATS[format], 5000 if torch.device(device).type == "cuda" else 200
    queries = normal(device, rows, heads, spec.dim, seed=seed + 1).to(spec.dtype)
    ckv, kpe = make_cache(device, format, num_slots, page_size, unseen, seed)
    q_nope, q_pe = (part if part is None else part.contiguous() for part in split(queries))
    batch = SparseBatch(format, q_nope, q_pe, ckv, kpe, draw_slots(ckv, rows, k, holes, seed + 2))
    if "sink" in options:
        batch.sink = 3 + 3 * normal(device, heads, seed=seed + 3)
    if "extra" in options:
        batch.extra_ckv, batch.extra_kpe = make_cache(
            device, spec.beside or format, num_slots // 3, 6, unseen, seed + 4
        )
        batch.extra_slots = draw_slots(batch.extra_ckv, rows, extra_k, holes, seed + 5)
    if "counts" in options:
        batch.slot_counts = draw_counts(batch.slots, seed + 6)
        batch.extra_slot_counts = draw_counts(batch.extra_slots, seed + 7) if "extra" in options else None
    return batch
