"""Shared network layers and weight files."""
