"""The benchmark of an attention layer of `transformers`, untouched and with kvsieve enabled."""
