"""Chooses the layer for a model."""

from typing import Any

from kvsieve.nn._blocks import MiniMaxM3Indexer
from kvsieve.nn._config import Config
from kvsieve.nn._dsa import DsaIndexer
from kvsieve.nn._families import GLM5_NEXT, MINIMAX, QWEN, V4, V41, family_of
from kvsieve.nn._layer import Indexer
from kvsieve.nn._pools import Glm5NextIndexer, QwenIndexer
from kvsieve.nn._v4 import DeepseekV4Indexer, DeepseekV41Indexer

_ALIKE_IN_ALL_LAYERS = (
    (V4, DeepseekV4Indexer),
    (GLM5_NEXT, Glm5NextIndexer),
    (QWEN, QwenIndexer),
    (MINIMAX, MiniMaxM3Indexer),
)
_FAMILIES = (*DsaIndexer.families, V41, *(family for family, _ in _ALIKE_IN_ALL_LAYERS))


def make_indexer(config: object, layer_id: int, **keywords: Any) -> Indexer:
    """Returns the indexer of a layer of the model that `config` names. The keywords are those of its class.

    Raises:
        ValueError: for a config that names no model, or one that kvsieve has no layer for.
    """
    settings = Config("make_indexer", config).with_text()
    found = family_of(settings, _FAMILIES)
    if found is None:
        raise settings.error("config has neither model_type nor architectures, expected one to name the model")
    for family, kind in _ALIKE_IN_ALL_LAYERS:
        if family is found:
            return kind(config, **keywords)
    return (DeepseekV41Indexer if found is V41 else DsaIndexer)(config, layer_id, **keywords)
