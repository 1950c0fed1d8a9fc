"""The test of a depth map against the depth maps of other views."""
