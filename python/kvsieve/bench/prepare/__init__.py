"""The part of the benchmark for preparing queries and keys."""
