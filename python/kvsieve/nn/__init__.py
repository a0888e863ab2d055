"""The indexer layers of DeepSeek-V3.2, GLM-5 and DeepSeek-V4, from hidden states to slots."""

from kvsieve.nn._layer import Indexer
from kvsieve.nn._models import DeepseekV4Indexer, DeepseekV32Indexer

__all__ = ["DeepseekV4Indexer", "DeepseekV32Indexer", "Indexer"]
