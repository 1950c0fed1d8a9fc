"""Compiles elementwise torch functions to one Triton kernel each, so that a GPU launches fewer operations."""
