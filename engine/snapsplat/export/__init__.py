"""Readers and writers that may use libraries beyond numpy and plyfile."""
