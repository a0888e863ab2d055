"""The part of the benchmark for sparse MLA attention, alone and in a step after the indexer."""
