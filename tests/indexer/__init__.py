"""`index_topk`, `index_scores` and `find_prefix_groups`."""
