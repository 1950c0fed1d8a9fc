"""The weighted quantile of the depths that support planes predict for each grid cell."""
