"""`sparse_mla_attention`."""
