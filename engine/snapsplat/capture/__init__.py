"""Readers for camera files, images, videos, sequences and depth maps."""
