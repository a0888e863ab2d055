"""The part of the benchmark for preparing queries and keys, and for the layers built on that.

Its modules have the jobs of those of the same names one level up.
"""
