"""Checks a model's layers, and replaces their `forward`. No class of `transformers` is changed."""

from functools import partial
from typing import Any, TypeVar

from torch import nn

from kvsieve.integrations._versions import UnsupportedError, require_host
from kvsieve.integrations.transformers import _compressed, _decoder
from kvsieve.integrations.transformers._families import FAMILIES, V4, Family, other_indexers, parts, sparse_layers
from kvsieve.integrations.transformers._forwards import replace, restore
from kvsieve.integrations.transformers._inference import for_inference

_Model = TypeVar("_Model", bound=nn.Module)
_MASK_MAKER = "create_masks_for_generate"  # `generate` looks for it on the model


def check_version() -> None:
    """Raises UnsupportedError unless the installed `transformers` is one that `enable` supports."""
    require_host("transformers")


def enable(model: _Model) -> _Model:
    """Makes a sparse model pick its keys, and attend to them, with kvsieve. Returns it.

    The parameters and the `state_dict` stay as they are. A second call changes nothing.

    Args:
        model: a model of `transformers`, a module that holds one, or a single attention layer.

    Raises:
        UnsupportedError: for another version of `transformers`, another model, or an indexer of other sizes. The
            model is then unchanged.
    """
    check_module("enable", model)
    check_version()
    layers = sparse_layers(model)
    if not layers:
        names = ", ".join(family.name("Attention") for family in FAMILIES)
        others = other_indexers(model)
        found = f"{' and '.join(others)}, which kvsieve does not serve" if others else "no layer to replace"
        raise UnsupportedError(f"enable: {type(model).__name__} has {found}, expected one of {names}")
    for family, layer in layers:
        _check_layer(family, layer)

    for family, layer in layers:
        replace(layer, partial(for_inference, family.attention))
    for family, indexer in parts(model, "Indexer"):
        replace(indexer, family.indexer)
    for family, compressor in parts(model, "Compressor"):
        if family.defines_forward_of(compressor):
            replace(compressor, _compressed.compressor)
    for family, decoder in parts(model, "Model"):
        if family.defines_forward_of(decoder):
            indexers = [indexer for _, indexer in parts(decoder, "Indexer") if family.quantises_keys]
            replace(decoder, partial(_decoder.forward, indexers=indexers, has_windows=family is V4))
    for family, generator in parts(model, "ForCausalLM"):
        if family is V4 and not hasattr(generator, _MASK_MAKER):
            setattr(generator, _MASK_MAKER, _decoder.keep_padding_mask)
    return model


def disable(model: _Model) -> _Model:
    """Undoes `enable`, and returns the model. A cache that was filled while it was enabled is of no further use."""
    check_module("disable", model)
    for module in model.modules():
        restore(module)
        if vars(module).get(_MASK_MAKER) is _decoder.keep_padding_mask:
            delattr(module, _MASK_MAKER)
    return model


def check_module(call: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{call}: model has type {type(model).__name__}, expected a torch.nn.Module")


def _check_layer(family: Family, layer: Any) -> None:
    for part in ("Attention", "Indexer"):
        for _, module in parts(layer, part):
            if not family.defines_forward_of(module):
                raise UnsupportedError(
                    f"enable: {type(module).__name__} has a forward of its own, expected that of {family.name(part)}"
                )
    config = layer.config.per_layer_config[layer.layer_idx] if family.has_dense_layers else layer.config
    if not getattr(config, "is_causal", True):
        raise UnsupportedError("enable: config.is_causal is False, expected a causal model")
    for name, allowed in family.sizes.items():
        if getattr(config, name) not in allowed:
            expected = f"1 to {allowed[-1]}" if isinstance(allowed, range) else " or ".join(map(str, allowed))
            raise UnsupportedError(f"enable: config.{name} is {getattr(config, name)}, expected {expected}")
