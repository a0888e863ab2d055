"""Contract point 6: a bad argument raises before anything is written, and the message names it.

These flaws are wrong in any call. The shapes and limits of a call's own are in its family's folder. The checks are
the same on every device.
"""

import re

import pytest
import torch

from contract.calls import CALLS_WITH_A_WORKSPACE, CPU, EVERY_CALL, Drawn, are_same, seeds_of, snapshot


def each_drawn(call, device=CPU):
    """After each, checks that nothing was written."""
    for seed in seeds_of(call, device):
        drawn = Drawn(call, seed, device)
        before = snapshot(drawn.written.values())
        yield drawn
        assert are_same(drawn.written.values(), before), f"{drawn} was refused and wrote"


def refusal(drawn, error, name, complaint):
    """A part of a tuple may go by another name, such as q_scales for the second of q."""
    label = r"\S+" if "." in name else re.escape(name)
    return pytest.raises(error, match=rf"^{drawn.function.__name__}: {label} {complaint}")


def like(tensor, dtype):
    return torch.zeros(tensor.shape, dtype=dtype)


def is_index(tensor):
    return tensor.dtype in (torch.int32, torch.int64)


def tensor_flaws(tensor):
    """Each is the bad argument, the error, and what the message says after its name."""
    yield "tensor", TypeError, "has type str, expected"
    yield like(tensor, torch.float64), TypeError, "has dtype float64, expected"
    yield like(tensor, torch.bool), TypeError, "has dtype bool, expected"
    if is_index(tensor):
        yield like(tensor, torch.float32), TypeError, "has dtype float32, expected int32"
        yield like(tensor, torch.int16), TypeError, "has dtype int16, expected int32"
    yield tensor.to("meta"), ValueError, "is on device meta, expected"
    yield tensor.expand(*[2] * (5 - tensor.dim()), *tensor.shape), ValueError, r"has shape \[2, .*expected"
    yield torch._neg_view(tensor), ValueError, ".*negated view"


@EVERY_CALL
def test_a_tensor_of_the_wrong_kind(call):
    for drawn in each_drawn(call):
        for name, tensor in drawn.tensors.items():
            for bad, error, complaint in tensor_flaws(tensor):
                with refusal(drawn, error, name, complaint):
                    drawn.run(tensor, bad)


@EVERY_CALL
def test_a_number_of_the_wrong_kind(call):
    for drawn in each_drawn(call):
        for name, value in drawn.arguments.items():
            if type(value) not in (int, float):
                continue
            kind = "an int" if type(value) is int else "a float"
            takes_tensor = name in ("k_scale", "v_scale")
            for bad in ["1", *[torch.tensor(1)] * (not takes_tensor), *[1.0] * (type(value) is int)]:
                with refusal(drawn, TypeError, name, f"has type {type(bad).__name__}, expected {kind}"):
                    drawn.run(**{name: bad})


@EVERY_CALL
def test_an_output_whose_rows_overlap(call):
    for drawn in each_drawn(call):
        for name, output in drawn.written.items():
            if len(output) > 1:
                with refusal(drawn, ValueError, name, "has strides .*expected"):
                    drawn.run(output, output[:1].expand_as(output))


@pytest.mark.parametrize("call", CALLS_WITH_A_WORKSPACE)
def test_a_workspace_of_the_wrong_kind(call):
    for drawn in each_drawn(call):
        with refusal(drawn, TypeError, "workspace", "has dtype float32, expected uint8"):
            drawn.run(workspace=torch.zeros(4))


@pytest.mark.gpu
@EVERY_CALL
def test_a_tensor_on_the_host_beside_those_on_a_gpu(backend, call):
    for drawn in each_drawn(call, backend.device):
        for tensor in filter(lambda tensor: tensor.is_cuda, drawn.tensors.values()):
            on_host = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            with pytest.raises(ValueError, match=rf"^{drawn.function.__name__}: .*(is on device|pageable host memory)"):
                drawn.run(tensor, on_host)
