"""SGLang's fused preparation of DeepSeek-V4's indexer queries."""

import torch
from torch import Tensor

import kvsieve
from kvsieve._calls.prepare import scale_weights
from kvsieve._calls.rope import ROPE_VALUES
from kvsieve._core.arguments import as_float, check_tensors


def fused_q_indexer_rope_hadamard_quant(
    q_input: Tensor, weight: Tensor, weight_scale: float, freqs_cis: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns float8_e4m3fn queries [T, H, 128], and weight * weight_scale * their scales as float32 [T, H, 1].

    Args:
        q_input: [T, H, 128]. Its last 64 values get interleaved RoPE, and then all get the Hadamard transform.
        weight: [T, H].
        freqs_cis: complex64 [positions, 32].
    """
    call = "fused_q_indexer_rope_hadamard_quant"
    q, weights = _prepare(call, "fp8", q_input, weight, weight_scale, freqs_cis, positions)
    assert isinstance(q, Tensor)
    return q, weights


def fused_q_indexer_rope_hadamard_fp4_quant(
    q_input: Tensor, weight: Tensor, weight_scale: float, freqs_cis: Tensor, positions: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The same for FP4: returns (int8 [T, H, 64], int32 [T, H]), and weight * weight_scale as float32 [T, H, 1]."""
    call = "fused_q_indexer_rope_hadamard_fp4_quant"
    q, weights = _prepare(call, "fp4", q_input, weight, weight_scale, freqs_cis, positions)
    assert isinstance(q, tuple)
    return q, weights


def fused_scale(weight: Tensor, out_scale: float, q_scale: Tensor) -> Tensor:
    """Returns weight [B, H] * out_scale * q_scale [B, H, 1] as [B, H, 1], rounded once to their common dtype."""
    check_tensors("fused_scale", ("weight", "q_scale"), (weight, q_scale))
    out = scale_weights(weight, as_float("fused_scale", "out_scale", out_scale), q_scale)
    return out.to(weight.dtype) if weight.dtype == q_scale.dtype else out


def _prepare(
    call: str, format: str, q: Tensor, weight: Tensor, weight_scale: float, freqs_cis: Tensor, positions: Tensor
) -> tuple[Tensor | tuple[Tensor, Tensor], Tensor]:
    check_tensors(call, ("q_input", "weight", "freqs_cis", "positions"), (q, weight, freqs_cis, positions))
    if freqs_cis.dtype != torch.complex64:
        raise TypeError(
            f"{call}: freqs_cis has dtype {str(freqs_cis.dtype).removeprefix('torch.')}, expected complex64"
        )
    if freqs_cis.shape[1:] != (ROPE_VALUES // 2,):
        raise ValueError(
            f"{call}: freqs_cis has shape {list(freqs_cis.shape)}, expected [positions, {ROPE_VALUES // 2}]"
        )
    rotation = kvsieve.Rotation(torch.view_as_real(freqs_cis), interleaved=True, last=True)
    scale = as_float(call, "weight_scale", weight_scale)
    prepared = kvsieve.prepare_queries(q, weight, positions, rotation, format=format, weight_scale=scale)
    return prepared.q, prepared.weights.unsqueeze(2)
