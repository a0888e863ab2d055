"""Finds a model's layers, checks them, and replaces their `forward`. No class of `transformers` is changed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import nn

from kvsieve._library import MAX_K
from kvsieve._prepare import HEAD_DIM
from kvsieve._rope import ROPE_VALUES
from kvsieve.integrations._versions import UnsupportedError, require_host
from kvsieve.integrations.transformers import _compressed, _compressor, _latent, _masks
from kvsieve.integrations.transformers._attending import MAX_HEADS
from kvsieve.integrations.transformers._inference import for_inference

_Model = TypeVar("_Model", bound=nn.Module)
_UNDO = "_kvsieve_undo"


class _Family(NamedTuple):
    folder: str
    prefix: str
    attention: Callable[..., Any]
    indexer: Callable[..., Any]

    def is_class(self, kind: type, part: str) -> bool:
        module = f"transformers.models.{self.folder}.modeling_{self.folder}"
        return (kind.__module__, kind.__name__) == (module, self.prefix + part)

    def includes(self, module: nn.Module, part: str) -> bool:
        return any(self.is_class(kind, part) for kind in type(module).__mro__)


_V4 = _Family("deepseek_v4", "DeepseekV4", _compressed.attention, _compressed.indexer)
_FAMILIES = (
    _Family("deepseek_v32", "DeepseekV32", _latent.attention, partial(_latent.indexer, interleaved=False)),
    _Family("glm_moe_dsa", "GlmMoeDsa", _latent.sharing_attention, partial(_latent.indexer, interleaved=True)),
    _V4,
)


def check_version() -> None:
    """Raises UnsupportedError unless the installed `transformers` is one that `enable` supports."""
    require_host("transformers")


def enable(model: _Model) -> _Model:
    """Makes a DeepSeek-V3.2, GLM-5 or DeepSeek-V4 model pick its keys, and attend to them, with kvsieve. Returns it.

    The parameters and the `state_dict` stay as they are. A second call changes nothing.

    Args:
        model: a model of `transformers`, a module that holds one, or a single attention layer.

    Raises:
        UnsupportedError: for another version of `transformers`, another model, or an indexer of other sizes. The
            model is then unchanged.
    """
    _check_module("enable", model)
    check_version()
    layers = list(_parts(model, "Attention"))
    if not layers:
        names = ", ".join(family.prefix + "Attention" for family in _FAMILIES)
        raise UnsupportedError(f"enable: {type(model).__name__} has no layer to replace, expected one of {names}")
    for family, layer in layers:
        _check_layer(family, layer)

    for family, layer in layers:
        _replace(layer, _forward_name(layer), partial(for_inference, family.attention, layer))
    for family, indexer in _parts(model, "Indexer"):
        _replace(indexer, _forward_name(indexer), partial(family.indexer, indexer))
    for _, decoder in _parts(model, "Model"):
        name = _forward_name(decoder)
        _replace(decoder, name, partial(_masks.without_dense_mask, getattr(decoder, name), decoder.config))
    # `generate` looks for these two on the model.
    for family, generator in _parts(model, "ForCausalLM"):
        _replace(generator, "create_masks_for_generate", _masks.keep_padding_mask)
        if family is _V4:
            _replace(generator, "_reorder_cache", _compressor.reorder_cache)
    return model


def disable(model: _Model) -> _Model:
    """Undoes `enable`, and returns the model. A cache that was filled while it was enabled is of no further use."""
    _check_module("disable", model)
    for module in model.modules():
        for name, earlier in vars(module).pop(_UNDO, {}).items():
            if earlier is None:
                delattr(module, name)
            else:
                setattr(module, name, earlier)
    return model


def _check_module(call: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{call}: model has type {type(model).__name__}, expected a torch.nn.Module")


def _parts(model: nn.Module, part: str) -> Iterator[tuple[_Family, Any]]:
    return ((family, module) for module in model.modules() for family in _FAMILIES if family.includes(module, part))


def _check_layer(family: _Family, layer: Any) -> None:
    for part in ("Attention", "Indexer"):
        for _, module in _parts(layer, part):
            if not family.is_class(_owner_of_forward(module), part):
                raise UnsupportedError(
                    f"enable: {type(module).__name__} has a forward of its own, expected that of {family.prefix}{part}"
                )
    config = layer.config
    if not getattr(config, "is_causal", True):
        raise UnsupportedError("enable: config.is_causal is False, expected a causal model")
    for name, least, most in (
        ("index_head_dim", HEAD_DIM, HEAD_DIM),
        ("qk_rope_head_dim", ROPE_VALUES, ROPE_VALUES),
        ("index_n_heads", 1, MAX_HEADS),
        ("index_topk", 1, MAX_K),
    ):
        if not least <= getattr(config, name) <= most:
            expected = least if least == most else f"{least} to {most}"
            raise UnsupportedError(f"enable: config.{name} is {getattr(config, name)}, expected {expected}")


def _owner_of_forward(module: nn.Module) -> type:
    return next(kind for kind in type(module).__mro__ if "forward" in vars(kind))


def _forward_name(module: nn.Module) -> str:
    """Under a `device_map`, `forward` moves the inputs to the module's device and then calls `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _replace(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    undo = vars(module).setdefault(_UNDO, {})
    if name not in undo:
        undo[name] = vars(module).get(name)
        setattr(module, name, function)
