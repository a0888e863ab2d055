"""The calls that prepare queries and keys."""
