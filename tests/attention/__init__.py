"""`mla_attention` and `merge_states`."""
