"""The benchmark of an attention layer of `transformers`, untouched and with kvsieve enabled.

Its modules have the jobs of those of the same names one level up.
"""
