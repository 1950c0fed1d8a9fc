"""Tensor types and operations."""
