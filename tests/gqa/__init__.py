"""sparse_attention and block_sparse_attention."""
