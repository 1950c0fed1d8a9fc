"""Synthetic training scenes with ground-truth depth and held-out target views."""
