"""Multi-view stereo: depth and confidence per view."""
