"""Makes Triton's interpreter round to the nearest even value and take any mask, as a GPU does."""

import contextlib
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

_TORCH_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}


def _convert_float(values, source, target, _rounding):
    converted = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8)).view(_TORCH_TYPES[source.name])
    bits = converted.to(_TORCH_TYPES[target.name]).view(torch.uint8).numpy()
    return bits.view(f"uint{target.primitive_bitwidth}").reshape(np.shape(values))


def _with_boolean_mask(name, place):
    """A scalar condition turns into integers as it is broadcast."""
    method = getattr(interpreter.InterpreterBuilder, name)

    def masked(builder, *arguments):
        arguments[place].data = arguments[place].data.astype(bool)
        return method(builder, *arguments)

    return mock.patch.object(interpreter.InterpreterBuilder, name, masked)


@contextlib.contextmanager
def as_on_a_gpu():
    with (
        mock.patch.object(interpreter, "_convert_float", _convert_float),
        _with_boolean_mask("create_masked_load", 1),
        _with_boolean_mask("create_masked_store", 2),
    ):
        yield
