"""Solutions for FlashInfer-Bench's definitions. `kvsieve export-flashinfer-bench` writes them into a data set."""

from kvsieve.integrations.flashinfer_bench._export import Export, export

__all__ = ["Export", "export"]
