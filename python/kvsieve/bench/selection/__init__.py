"""The part of the benchmark for selection on given scores: `topk` and MiniMax's block selection.

Its modules have the jobs of those of the same names one level up.
"""
