"""The table of cosines and sines that a `Rotation` holds."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvsieve._arguments import DeviceLike, as_float, as_int

ROPE_VALUES = 64
_PAIRS = ROPE_VALUES // 2
_MAX_POSITIONS = 1 << 26
_POSITIONS_AT_ONCE = 1 << 16


def rope_table(
    num_positions: int, theta: float = 10000.0, scaling: Mapping[str, Any] | None = None, *, device: DeviceLike = None
) -> Tensor:
    """Returns float32 [num_positions, 32, 2]: the cosine and sine of position * theta^(-pair / 32).

    The angles are computed in float64, since near position 1M a float32 angle is off by up to 0.03.

    Args:
        scaling: a model config's `rope_scaling` or `rope_parameters`, of type "default", "linear" or "yarn".
    """
    count = as_int("rope_table", "num_positions", num_positions)
    if not 1 <= count <= _MAX_POSITIONS:
        raise ValueError(f"rope_table: num_positions is {count}, expected 1 to {_MAX_POSITIONS}")
    if not 1 < as_float("rope_table", "theta", theta) < math.inf:
        raise ValueError(f"rope_table: theta is {theta}, expected a finite number above 1")
    if not isinstance(scaling, Mapping | None):
        raise TypeError(f"rope_table: scaling has type {type(scaling).__name__}, expected a dict")
    rates, size = _scaled_rates(float(theta), scaling or {})

    table = torch.empty(count, _PAIRS, 2, dtype=torch.float32, device=device)
    if table.is_meta:
        return table
    speeds = table.new_tensor(rates, dtype=torch.float64)
    for first in range(0, count, _POSITIONS_AT_ONCE):
        lines = table[first : first + _POSITIONS_AT_ONCE]
        angles = torch.arange(first, first + len(lines), dtype=torch.float64, device=table.device).outer(speeds)
        lines[:, :, 0], lines[:, :, 1] = size * angles.cos(), size * angles.sin()
    return table


def _scaled_rates(theta: float, scaling: Mapping[str, Any]) -> tuple[list[float], float]:
    """Each pair's radians for each position, and the factor on the cosines and sines."""
    rates = [theta ** (-pair / _PAIRS) for pair in range(_PAIRS)]
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind == "default":
        return rates, 1.0
    if kind not in ("linear", "yarn"):
        raise ValueError(f"rope_table: scaling has rope_type {kind!r}, expected 'default', 'linear' or 'yarn'")
    factor = _positive(scaling, "factor")
    if kind == "linear":
        return [rate / factor for rate in rates], 1.0
    slowed = _yarn_shares(theta, scaling)
    scaled = [rate * (1 - share + share / factor) for rate, share in zip(rates, slowed, strict=True)]
    return scaled, _yarn_size(factor, scaling)


def _yarn_shares(theta: float, scaling: Mapping[str, Any]) -> list[float]:
    """How far each pair is slowed: 0 if it turns often in the original context, and 1 if it barely does."""
    context = _positive(scaling, "original_max_position_embeddings")
    fast, slow = (
        _PAIRS * math.log(context / (math.tau * _positive(scaling, name, turns)), theta)
        for name, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if scaling.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, ROPE_VALUES - 1)
    return [min(max((pair - fast) / (slow - fast or 1e-3), 0), 1) for pair in range(_PAIRS)]


def _yarn_size(factor: float, scaling: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        usual = (1 + growth * _positive(scaling, "mscale")) / (1 + growth * _positive(scaling, "mscale_all_dim"))
    else:
        usual = 1 + growth
    return _positive(scaling, "attention_factor", usual)


def _positive(scaling: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = default if scaling.get(name) is None else scaling[name]
    if value is None or not 0 < as_float("rope_table", f"scaling[{name!r}]", value) < math.inf:
        raise ValueError(f"rope_table: scaling[{name!r}] is {value}, expected a positive number")
    return float(value)
