"""A layer's RoPE table: its settings, as `transformers` reads them from a config, and its sharing between layers."""

import math
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

import kvsieve
from kvsieve._calls.rope import DEFAULT_THETA, ROPE_VALUES, scaling_type
from kvsieve._core.arguments import as_int
from kvsieve.nn._config import Config

_ORIGINAL = "original_max_position_embeddings"
_V4_THETA = 160000.0
_V4_HEAD_DIM = 512
_TABLES: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()


class RopeSettings(NamedTuple):
    num_positions: int
    scaling: dict[str, Any]  # with its rope_theta
    speeds: tuple[float, ...] | None = None

    def table(self, weight: Tensor) -> Tensor:
        """For the layer that has this weight. One table serves all on a device: for 1M positions it takes 256 MiB."""
        key = repr((self, weight.device))
        if is_fake(weight) or (table := _TABLES.get(key)) is None:
            with torch.inference_mode(False):
                table = kvsieve.rope_table(
                    self.num_positions, scaling=self.scaling, device=weight.device, speeds=self.speeds
                )
            if not is_fake(table):
                _TABLES[key] = table
                if table.is_cuda:
                    torch.cuda.current_stream(table.device).synchronize()  # its layers may run on any stream
        return table


def attention_rope(config: Config, max_positions: int | None, head_dim: int = ROPE_VALUES) -> RopeSettings:
    """The RoPE that an indexer shares with its attention, whose partial_rotary_factor is a share of `head_dim`."""
    scaling = _parameters(config)
    if isinstance(scaling.get("indexed_attention"), Mapping):  # a dict for each type of layer
        scaling = _given(scaling["indexed_attention"])
        head_dim = config.get("head_dim", head_dim)
    elif head_dim != ROPE_VALUES:
        scaling.setdefault("partial_rotary_factor", config.get("partial_rotary_factor", 1.0))
    for name in ("mrope_section", "mrope_interleaved"):  # in text, all axes have the token's position
        scaling.pop(name, None)
    if _is_yarn(scaling) and config.get(_ORIGINAL) is not None:
        scaling[_ORIGINAL] = config.get(_ORIGINAL)
    scaling.setdefault("rope_theta", config.get("rope_theta", DEFAULT_THETA))
    return _settings(config, scaling, head_dim, max_positions)


def v4_rope(config: Config, max_positions: int | None) -> RopeSettings:
    scaling = _parameters(config)
    if isinstance(scaling.get("compress"), Mapping):
        scaling = _given(scaling["compress"])
        if "rope_theta" not in scaling:
            raise config.error("config.rope_parameters['compress'] has no rope_theta, expected one")
    else:
        # As in a config.json, whose rope_theta is the sliding window's. The model leaves YaRN's factor off the table.
        scaling["rope_theta"] = config.get("compress_rope_theta", _V4_THETA)
        if _is_yarn(scaling):
            scaling.setdefault("attention_factor", 1.0)
    if not scaling.get("truncate", True):
        raise config.error("config.rope_parameters has truncate=False, which DeepSeek-V4 does not take")
    return _settings(config, scaling, config.get("head_dim", _V4_HEAD_DIM), max_positions)


def _parameters(config: Config) -> dict[str, Any]:
    new, old = config.get("rope_parameters", {}), config.get("rope_scaling", {})
    for name, value in (("rope_parameters", new), ("rope_scaling", old)):
        if not isinstance(value, Mapping):
            raise TypeError(f"{config.owner}: config.{name} has type {type(value).__name__}, expected a dict")
    if new and old and new != old:
        raise config.error("config.rope_parameters and config.rope_scaling differ, expected one of them")
    return _given(new or old)


def _given(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A None means that a key is absent, except that it switches `truncate` off."""
    return {name: value for name, value in parameters.items() if value is not None or name == "truncate"}


def _is_yarn(scaling: Mapping[str, Any]) -> bool:
    return "yarn" in (scaling.get("rope_type"), scaling.get("type"))


def _settings(config: Config, scaling: dict[str, Any], head_dim: int, max_positions: int | None) -> RopeSettings:
    share = scaling.pop("partial_rotary_factor", config.get("partial_rotary_factor"))
    if share is not None and int(head_dim * share) != ROPE_VALUES:
        raise config.error(f"config.partial_rotary_factor is {share}, expected {ROPE_VALUES / head_dim}")
    kind = scaling_type(scaling)
    if kind == "yarn" and _ORIGINAL not in scaling:
        scaling[_ORIGINAL] = config.size("max_position_embeddings")
    elif kind == "yarn" and "factor" not in scaling:
        scaling["factor"] = config.size("max_position_embeddings") / Config(config.owner, scaling).size(_ORIGINAL)
    kvsieve.rope_table(1, scaling=scaling, device="meta")  # names a bad value

    if max_positions is not None:
        if as_int(config.owner, "max_positions", max_positions) < 1:
            raise config.error(f"max_positions is {max_positions}, expected 1 or more")
        return RopeSettings(int(max_positions), scaling)
    # Some configs give the context after scaling, and some that before.
    context = config.size("max_position_embeddings")
    scaled = 0 if kind == "default" else math.ceil(scaling["factor"] * scaling.get(_ORIGINAL, context))
    return RopeSettings(max(context, scaled), scaling)
