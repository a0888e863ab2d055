"""The calls that make, fill and read caches."""
