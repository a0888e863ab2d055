"""The benchmark and the `kvsieve` command."""
