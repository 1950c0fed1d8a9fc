"""The stereo kernels, one package each. Callers import `dispatch`, which selects the implementation by device."""
