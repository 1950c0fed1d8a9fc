"""Gather each pixel's plane hypotheses from a pool of planes."""
