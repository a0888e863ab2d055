"""The part of the benchmark for preparing queries and keys, and for the layers built on that."""
