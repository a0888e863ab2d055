"""The indexer layers of the sparse models, from hidden states to picks."""

from kvsieve.nn._blocks import MiniMaxM3Indexer
from kvsieve.nn._choice import make_indexer
from kvsieve.nn._dsa import DeepseekV32Indexer, DsaIndexer
from kvsieve.nn._layer import Indexer
from kvsieve.nn._pools import Glm5NextIndexer, QwenIndexer
from kvsieve.nn._v4 import DeepseekV4Indexer, DeepseekV41Indexer

__all__ = [
    "DeepseekV4Indexer",
    "DeepseekV32Indexer",
    "DeepseekV41Indexer",
    "DsaIndexer",
    "Glm5NextIndexer",
    "Indexer",
    "MiniMaxM3Indexer",
    "QwenIndexer",
    "make_indexer",
]
