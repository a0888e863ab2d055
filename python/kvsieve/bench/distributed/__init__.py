"""The part of the benchmark for keys that are spread over ranks. One device plays them all, with no process group."""
