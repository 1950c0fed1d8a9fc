"""Splat-SAP stage 1: scale-aware point map refinement."""
