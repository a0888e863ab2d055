"""The table of cosines and sines that a `Rotation` holds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kvsieve._core.arguments import DeviceLike, as_float, as_int

ROPE_VALUES = 64
_PAIRS = ROPE_VALUES // 2
_MAX_POSITIONS = 1 << 26
_POSITIONS_AT_ONCE = 1 << 16
DEFAULT_THETA = 10000.0
_YARN_KEYS = (
    *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
    *("attention_factor", "mscale", "mscale_all_dim"),
)
_KNOWN_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", *_YARN_KEYS)
_KNOWN_SHARES = (None, 1, ROPE_VALUES / 512)  # of a head that is turned: all 64 values, or 64 of DeepSeek-V4's 512


def rope_table(
    num_positions: int,
    theta: float | None = None,
    scaling: Mapping[str, Any] | None = None,
    *,
    device: DeviceLike = None,
    speeds: Sequence[float] | None = None,
) -> Tensor:
    """Returns float32 [num_positions, 32, 2]: the cosine and sine of position * theta^(-pair / 32).

    The angles are computed in float64, since near position 1M a float32 angle is off by up to 0.03.

    Args:
        theta: by default the `rope_theta` in `scaling`, or 10,000 without `scaling`.
        scaling: a model config's `rope_scaling` or `rope_parameters`, of type "default", "linear" or "yarn". It is
            read as `transformers` reads it. One that does not settle the table is refused.
        speeds: a factor on the angles of each of the 32 pairs, for a model that has learned them.
    """
    count = as_int("rope_table", "num_positions", num_positions)
    if not 1 <= count <= _MAX_POSITIONS:
        raise ValueError(f"rope_table: num_positions is {count}, expected 1 to {_MAX_POSITIONS}")
    if not isinstance(scaling, Mapping | None):
        raise TypeError(f"rope_table: scaling has type {type(scaling).__name__}, expected a dict")
    scaling = scaling or {}
    kind = scaling_type(scaling)
    rates, size = _scaled_rates(kind, _theta(theta, scaling), scaling)
    if speeds is not None:
        factors = [as_float("rope_table", "an entry of speeds", speed) for speed in speeds]
        if len(factors) != _PAIRS or not all(map(math.isfinite, factors)):
            raise ValueError(f"rope_table: speeds is {factors}, expected {_PAIRS} finite numbers")
        rates = [rate * factor for rate, factor in zip(rates, factors, strict=True)]

    table = torch.empty(count, _PAIRS, 2, dtype=torch.float32, device=device)
    if table.is_meta:
        return table
    radians = table.new_tensor(rates, dtype=torch.float64)
    for first in range(0, count, _POSITIONS_AT_ONCE):
        lines = table[first : first + _POSITIONS_AT_ONCE]
        angles = torch.arange(first, first + len(lines), dtype=torch.float64, device=table.device).outer(radians)
        lines[:, :, 0], lines[:, :, 1] = size * angles.cos(), size * angles.sin()
    return table


def scaling_type(scaling: Mapping[str, Any]) -> str:
    """Returns "default", "linear" or "yarn", and raises for a dict that may ask for more than those."""
    given = {name: value for name, value in scaling.items() if value is not None}
    if nested := [name for name, value in given.items() if isinstance(value, Mapping)]:
        raise ValueError(f"rope_table: scaling holds the dicts {nested}, expected the one for your layer")
    kind: str = given.get("rope_type") or given.get("type") or "default"
    if kind not in ("default", "linear", "yarn"):
        raise ValueError(f"rope_table: scaling has rope_type {kind!r}, expected 'default', 'linear' or 'yarn'")
    if given.get("type", kind) != kind:
        raise ValueError(f"rope_table: scaling has rope_type {kind!r} and type {given['type']!r}, expected one of them")
    if not given.keys() & {"rope_type", "type"} and given.keys() & set(_YARN_KEYS):
        raise ValueError(f"rope_table: scaling has {list(given)} but no rope_type, expected 'linear' or 'yarn'")
    if unknown := [name for name in given if name not in _KNOWN_KEYS]:
        raise ValueError(f"rope_table: scaling has {unknown}, which may change the table in a way that kvsieve lacks")
    if given.get("partial_rotary_factor") not in _KNOWN_SHARES:
        raise ValueError(
            f"rope_table: scaling['partial_rotary_factor'] is {given['partial_rotary_factor']}, expected 1 or "
            f"DeepSeek-V4's 0.125. The table turns {ROPE_VALUES} values: if your model does too, leave that key out."
        )
    return kind


def _theta(theta: float | None, scaling: Mapping[str, Any]) -> float:
    own = None if scaling.get("rope_theta") is None else _positive(scaling, "rope_theta")
    if theta is None and own is None and scaling:
        raise ValueError("rope_table: scaling has no rope_theta, expected the config's as theta")
    value = (own or DEFAULT_THETA) if theta is None else as_float("rope_table", "theta", theta)
    if not 1 < value < math.inf:
        raise ValueError(f"rope_table: theta is {own if theta is None else theta}, expected a finite number above 1")
    if own not in (None, value):
        raise ValueError(f"rope_table: theta is {theta} and scaling['rope_theta'] is {own}, expected one of them")
    return value


def _scaled_rates(kind: str, theta: float, scaling: Mapping[str, Any]) -> tuple[list[float], float]:
    """Each pair's radians for each position, and the factor on the cosines and sines."""
    rates = [theta ** (-pair / _PAIRS) for pair in range(_PAIRS)]
    if kind == "default":
        return rates, 1.0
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
