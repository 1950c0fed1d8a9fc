"""Splat-SAP: scale-aware point maps and the Gaussian plane."""
