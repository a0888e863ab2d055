"""The benchmark of the indexer: scoring keys and picking the best."""
