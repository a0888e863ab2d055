"""`kvsieve soak`."""
