"""The part of the benchmark for selection on given scores: `topk` and MiniMax's block selection."""
