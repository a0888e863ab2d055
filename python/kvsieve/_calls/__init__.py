"""The public calls, a module for each family."""
