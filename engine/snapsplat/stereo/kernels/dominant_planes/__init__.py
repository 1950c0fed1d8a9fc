"""Robust fitting of the planes that contain most of a set of points."""
