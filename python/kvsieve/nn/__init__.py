"""The indexer layers of DeepSeek-V3.2, GLM-5, DeepSeek-V4 and V4.1, from hidden states to slots."""

from kvsieve.nn._layer import Indexer
from kvsieve.nn._models import DeepseekV4Indexer, DeepseekV32Indexer, DeepseekV41Indexer

__all__ = ["DeepseekV4Indexer", "DeepseekV32Indexer", "DeepseekV41Indexer", "Indexer"]
