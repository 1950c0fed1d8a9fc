"""The `snapsplat` command line."""
