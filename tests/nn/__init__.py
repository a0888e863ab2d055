"""The indexer layers."""
