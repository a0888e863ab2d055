"""The part of the benchmark for dense MLA attention.

Its modules have the jobs of those of the same names one level up.
"""
