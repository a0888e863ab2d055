"""What every call owes to PyTorch's tensors: autograd, version counters, aliases, views and workspaces."""

import inspect

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map

import kvsieve
from contract.calls import CALLS_WITH_A_WORKSPACE, EVERY_CALL, Drawn, are_same, seeds_of, snapshot

SEEDS = range(4)


def is_wide_float(tensor):
    return torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.element_size() > 1


@EVERY_CALL
def test_every_write_changes_the_tensors_version(backend, call):
    for seed in SEEDS:
        drawn = Drawn(call, seed, backend.device)
        before = {path: tensor._version for path, tensor in drawn.tensors.items()}
        drawn.run()
        assert {path for path, tensor in drawn.tensors.items() if tensor._version != before[path]} == set(drawn.written)


@EVERY_CALL
def test_a_call_returns_the_outputs_that_it_is_given(backend, call):
    for seed in SEEDS:
        drawn = Drawn(call, seed, backend.device)
        given = {id(tensor) for name, tensor in drawn.written.items() if name.split(".")[0] in ("out", "lse")}
        assert given <= {id(tensor) for tensor in tree_leaves(drawn.run())}


@EVERY_CALL
def test_a_backward_pass_through_any_result_raises(backend, call):
    for seed in SEEDS:
        for path in [p for p, tensor in Drawn(call, seed, backend.device).read.items() if is_wide_float(tensor)]:
            drawn = Drawn(call, seed, backend.device)
            source = drawn.read[path].detach().requires_grad_()
            returned = drawn.run(drawn.read[path], source)
            for result in filter(is_wide_float, [*tree_leaves(returned), *drawn.written.values()]):
                with pytest.raises(NotImplementedError, match="no backward pass"):
                    torch.autograd.grad(result, source, torch.ones_like(result), retain_graph=True)


def moved_into(tensor, other):
    """A view like `tensor` whose first byte is that of `other`, and `other` as such a view."""
    memory = torch.zeros(max(t.untyped_storage().nbytes() for t in (tensor, other)) + 16, dtype=torch.uint8)
    memory = memory.to(tensor.device)[: len(memory) // 16 * 16]
    views = [memory.view(t.dtype).as_strided(t.shape, t.stride()) for t in (tensor, other)]
    return views


@EVERY_CALL
def test_an_output_that_overlaps_any_other_tensor_is_refused(backend, call):
    # These work in place, and their own tests cover that.
    allowed = {("copy_mla_tokens", "source"), ("remap_slots", "slots"), ("rotate_heads", "heads")}
    for seed in seeds_of(call, backend.device):
        drawn = Drawn(call, seed, backend.device)
        for output in drawn.written.values():
            for path, other in drawn.tensors.items():
                if other is output or other.device != output.device or (call, path) in allowed:
                    continue
                if call.startswith("minimax") and path == "score" and other.stride(2) != 1:
                    continue  # it is copied
                moved = dict(zip((id(output), id(other)), moved_into(output, other), strict=True))
                arguments = tree_map(lambda leaf, moved=moved: moved.get(id(leaf), leaf), drawn.arguments)
                with pytest.raises(ValueError, match="overlap"):
                    drawn.function(**arguments)
                assert not any(view.any() for view in snapshot(moved.values()))


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS_WITH_A_WORKSPACE)
@pytest.mark.parametrize("kind", ["ones", "written", "written through a view", "written in inference mode"])
def test_a_workspace_may_hold_anything(backend, call, kind):
    workspace = torch.empty_like(backend.workspace) if kind == "ones" else kvsieve.new_workspace(backend.device)
    for seed in range(8):
        expected, got = (Drawn(call, seed, backend.device) for _ in range(2))
        expected.run()
        with torch.inference_mode(kind == "written in inference mode"):
            (workspace[:4096] if "view" in kind else workspace).fill_(1)
        got.run(workspace=workspace)
        assert are_same(got.written.values(), expected.written.values())


def attention_inputs(device):
    generator = torch.Generator().manual_seed(0)
    kv, x, p = (torch.randn(shape, generator=generator).to(device) for shape in ((1, 64, 512), (1, 4, 512), (512, 512)))
    slots = torch.arange(64, device=device)[None]

    def attend(q, **more):
        return kvsieve.sparse_mla_attention(q.bfloat16(), None, kv.bfloat16(), None, slots, 0.07, **more)[0]

    return attend, x, (p / 23).requires_grad_()


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
def test_a_residual_connection_does_not_hide_the_missing_gradient(backend, compiler):
    attend, x, p = attention_inputs(backend.device)

    def layer(x, p):
        return x + attend(x @ p)

    torch.compiler.reset()
    result = (torch.compile(layer, backend=compiler, fullgraph=True) if compiler else layer)(x.requires_grad_(), p)
    with torch.no_grad():
        torch.testing.assert_close(result, layer(x, p), atol=0.05, rtol=0)
        assert not layer(x, p).requires_grad
    with pytest.raises(NotImplementedError, match="sparse_mla_attention has no backward pass"):
        result.sum().backward()


def test_a_result_that_is_overwritten_before_the_backward_pass_raises(backend):
    attend, x, p = attention_inputs(backend.device)
    buffer = torch.empty_like(x, dtype=torch.bfloat16)
    loss = (attend(x, out=buffer) * p[0].bfloat16()).sum()
    attend(2 * x, out=buffer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_forward_mode_raises(backend):
    attend, x, _ = attention_inputs(backend.device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        attend(forward_ad.make_dual(x, torch.ones_like(x)))


def test_slices_of_one_buffer_are_told_apart_exactly(backend):
    scores = torch.randn(2, 512, generator=torch.Generator().manual_seed(0)).to(backend.device)
    table = torch.arange(2 * 768, dtype=torch.int32, device=backend.device).view(2, 768)
    expected = kvsieve.topk(scores, 256, block_table=table[:, :512])
    with pytest.raises(ValueError, match="topk: out and block_table overlap"):
        kvsieve.topk(scores, 256, block_table=table[:, :512], out=table[:, 511:-1])
    assert torch.equal(kvsieve.topk(scores, 256, block_table=table[:, :512], out=table[:, 512:]), expected)


@EVERY_CALL
def test_none_for_an_argument_that_is_not_optional_is_named(call):
    drawn = Drawn(call, 0, torch.device("cpu"))
    for name, parameter in inspect.signature(drawn.function, eval_str=True).parameters.items():
        if parameter.annotation in (torch.Tensor, int, float):
            for outputs in (
                {},
                {key: None for key in ("out", "lse") if key in drawn.arguments and call != "gather_keys"},
            ):
                with pytest.raises(TypeError, match=f"^{drawn.function.__name__}: {name} has type NoneType, expected"):
                    drawn.run(**outputs | {name: None})
