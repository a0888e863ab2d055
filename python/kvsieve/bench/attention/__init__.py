"""The part of the benchmark for dense MLA attention."""
