"""SubSplat: sub-pixel child Gaussians."""
