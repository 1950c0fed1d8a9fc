"""Runs the reconstruction stages in order, for one capture or for the frames of a sequence."""
