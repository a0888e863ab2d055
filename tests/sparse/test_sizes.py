"""sparse_mla_attention at every size that changes its route."""

import pytest
import torch

import kvsieve
from support.attention_checks import assert_close, assert_identical, check, check_with_max_logits, exact, run
from support.routes import H100
from support.sparse_inputs import EVERY_FORMAT, EVERY_LAYOUT, FORMATS, OPTIONS, make_sparse_batch, normal, split

pytestmark = pytest.mark.simd

ROWS_AND_K = {
    "few_rows": (3, 2048),
    "dozens_of_rows": (40, 700),
    "hundreds_of_rows": (140, 1500),
    "many_rows": (1100, 150),
}


def test_the_shapes_reach_each_of_hoppers_kernels_split_and_whole():
    launches = [
        kvsieve.route("sparse_mla_attention", card=H100, rows=rows, heads=heads, k=k, packed=packed)[0]
        for rows, k in ROWS_AND_K.values()
        for heads in (5, 16, 24, 64, 128)
        for packed in (False, True)
    ]
    reached = {(kernel, choices["tile_queries"], choices["pieces"] > 1) for kernel, choices in launches}
    tiles = [("narrow_kernel", 16), ("narrow_kernel", 32), ("narrow_kernel", 64), ("wide_kernel", 64)]
    assert reached >= {(*tile, is_split) for tile in tiles for is_split in (False, True)}
    assert reached >= {("clustered_kernel", 8, True), ("clustered_kernel", 16, True)}


def test_the_shapes_reach_each_kernel_for_v41():
    launches = [
        kvsieve.route("sparse_mla_attention", card=H100, rows=rows, heads=heads, k=k, widened=True)[-1]
        for rows, k in ROWS_AND_K.values()
        for heads in (5, 16, 24)
    ]
    reached = {(kernel, choices["tile_queries"], choices["pieces"] > 1) for kernel, choices in launches}
    assert reached == {
        ("sliced_kernel", *tile) for tile in [(8, False), (8, True), (16, False), (16, True), (32, False)]
    }


@pytest.mark.gpu
@EVERY_FORMAT
@pytest.mark.parametrize("heads", [1, 5, 16, 24, 64, 100, 128])
@pytest.mark.parametrize("shape", ROWS_AND_K)
def test_every_route_with_no_option_and_with_all(backend, format, heads, shape):
    check(make_sparse_batch(backend.device, *ROWS_AND_K[shape], format=format, heads=heads, page_size=64))
    batch = make_sparse_batch(backend.device, *ROWS_AND_K[shape], format=format, heads=heads, options=OPTIONS)
    check_with_max_logits(batch)


@pytest.mark.gpu
@EVERY_LAYOUT
@pytest.mark.parametrize("heads", [16, 40, 128])
@pytest.mark.parametrize("shape", ROWS_AND_K)
def test_every_route_with_each_option_alone(backend, format, heads, shape):
    for option in (*OPTIONS, "max_logits"):
        batch = make_sparse_batch(backend.device, *ROWS_AND_K[shape], format=format, heads=heads, options=(option,))
        (check_with_max_logits if option == "max_logits" else check)(batch, option)


@pytest.mark.sanitizer
@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "f16", "bf16_512", "f16_512", "v32", "v4", "v41", "v41_fp4_new"])
@pytest.mark.parametrize("heads", [5, 24, 100])
def test_every_kernel_path_briefly(backend, format, heads):
    for rows, k, options in [(2, 700, OPTIONS), (2, 17, ()), (9, 300, ()), (300, 70, ()), (1100, 9, OPTIONS)]:
        batch = make_sparse_batch(backend.device, rows, k, format=format, heads=heads, options=options, extra_k=5)
        batch.slots[0, :3] = batch.ints([batch.num_slots - 1, batch.num_slots, 1])
        (check_with_max_logits if options else check)(batch)


@pytest.mark.gpu
@EVERY_LAYOUT
@pytest.mark.parametrize("rows", [1, 7])
def test_clusters_of_every_size(backend, format, rows):
    widest = make_sparse_batch(backend.device, rows, 16 * 64, format=format, heads=13, options=("sink",))
    for tiles in range(1, 17):
        check_with_max_logits(widest.replace(slots=widest.slots[:, : 64 * tiles]), f"{tiles} tiles")


@pytest.mark.parametrize("heads", [1, 15, 17, 33, 63, 65, 127, 128])
def test_any_number_of_heads(backend, heads):
    check(make_sparse_batch(backend.device, 2, 50, format="v32", heads=heads, options=("sink",)))


@pytest.mark.parametrize(
    ("format", "heads"),
    [
        ("v4", 3),
        *(
            pytest.param(format, heads, marks=pytest.mark.gpu)
            for format in ("bf16", "v32", "v4", "v41_fp4")
            for heads in (16, 64, 128)
        ),
    ],
)
def test_k_on_either_side_of_every_tile(backend, format, heads):
    tiles = (16, 32, 48, 64, 96, 128, 192, 256, 512, 2048) if backend.is_gpu else (16, 48, 384)
    widest = make_sparse_batch(backend.device, 2, tiles[-1] + 3, format=format, heads=heads, holes=0)
    for k in (1, 2, 7, *(tile + step for tile in tiles for step in (-1, 0, 1)), tiles[-1] + 3):
        batch = widest.replace(slots=widest.slots[:, :k].contiguous())
        check(batch)
        if backend.is_gpu:
            check(batch, batch_invariant=True)


@pytest.mark.slow
@EVERY_LAYOUT
@pytest.mark.parametrize("heads", [2, pytest.param(70, marks=pytest.mark.gpu)])
def test_counts_of_both_lists_on_either_side_of_every_tile(backend, format, heads):
    counts = [0, 1, 15, 16, 17, 47, 48, 49, 63, 64, 65, 255, 256, 257] if backend.is_gpu else [0, 1, 47, 48, 49]
    k = counts[-1]
    batch = make_sparse_batch(
        backend.device, len(counts) ** 2, k, format=format, heads=heads, options=("extra",), extra_k=k, holes=0
    )
    batch.slot_counts, batch.extra_slot_counts = torch.cartesian_prod(batch.ints(counts), batch.ints(counts)).T
    check(batch)


@EVERY_LAYOUT
def test_any_page_size(backend, format):
    for page_size in (1, 3, 64, 257):
        check(make_sparse_batch(backend.device, 1, 60, format=format, heads=2, page_size=page_size))


@pytest.mark.slow
def test_ten_thousand_rows(backend):
    few = make_sparse_batch(backend.device, 7, 3, format="v4", heads=1, options=OPTIONS, extra_k=2)
    rows = torch.arange(10_000, device=backend.device) % 7
    assert_close(run(few.rows(rows)), [result[rows] for result in exact(few)])


@pytest.mark.slow
@pytest.mark.parametrize("heads", [2, pytest.param(128, marks=pytest.mark.gpu)])
def test_the_longest_list(backend, heads):
    batch = make_sparse_batch(backend.device, 1, 64, format="v32", heads=heads)
    slots = batch.slots.new_full((1, 2**24), -1)
    slots[0, 2**18 - 1 :: 2**18] = batch.slots[0]
    assert_close(run(batch.replace(slots=slots)), exact(batch), rounded_at=batch.rounded_at)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "heads"), [("v41", 8), ("v41_fp4_new", 16), ("v41_fp4", 24)])
def test_whole_rows_on_either_side_of_where_sums_are_set_aside(backend, format, heads):
    counts = [8191, 8192, 8193, 8224, 8225, 8257, 16385, 25_000]
    batch = make_sparse_batch(backend.device, len(counts), counts[-1], format=format, heads=heads)
    batch = batch.with_queries(lambda q: q * 4).replace(slot_counts=batch.ints(counts))
    check(batch, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
def test_one_long_row_among_short_ones(backend, heads):
    batch = make_sparse_batch(backend.device, 20, 50_000, format="v32", heads=heads)
    check(batch.replace(slot_counts=batch.ints([10] * 7 + [50_000] + [3] * 12)))


@pytest.mark.gpu
@EVERY_LAYOUT
@pytest.mark.parametrize("heads", [16, 72])
def test_slots_whose_byte_offsets_pass_2_to_the_32(backend, format, heads):
    spec, page_size = FORMATS[format], 64
    token_bytes = {"v32": 656, "v4": 584, "v41": 528, None: 2 * spec.dim}[spec.packing]
    num_pages = 2**32 // (page_size * token_bytes) + 8
    memory = backend.uninitialised(num_pages * page_size * token_bytes, torch.uint8).view(num_pages, page_size, -1)
    ckv, kpe = (memory, None) if spec.packing else split(memory.view(spec.dtype))

    small = make_sparse_batch(backend.device, 2, 300, format=format, heads=heads, page_size=page_size)
    near = torch.arange(300, device=backend.device)
    far = torch.cat([near[:100] + first for first in (0, 2**31 // token_bytes - 20, 2**32 // token_bytes - 20)])
    batches = [small.replace(slots=near.expand(2, -1)), small.replace(ckv=ckv, kpe=kpe, slots=far.expand(2, -1))]
    for batch in batches:
        batch.store(normal(backend.device, 300, spec.dim, seed=9), batch.slots[0])
    assert_identical(run(batches[1]), check(batches[0]))
