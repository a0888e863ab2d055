"""The part of the benchmark for sparse MLA attention, alone and in a step after the indexer.

Its modules have the jobs of those of the same names one level up.
"""
