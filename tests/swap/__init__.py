"""Hierarchical caches."""
