"""The part of the benchmark for hierarchical caches.

Its modules have the jobs of those of the same names one level up.
"""
