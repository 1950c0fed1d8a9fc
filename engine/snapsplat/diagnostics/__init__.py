"""Environment checks for `snapsplat doctor` and Check Engine."""
