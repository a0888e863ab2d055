"""The calls that select from given scores."""
