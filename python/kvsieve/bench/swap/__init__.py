"""The part of the benchmark for hierarchical caches."""
