"""Semi-global matching (SGM): cost aggregation along eight paths, over depth labels or per-pixel planes."""
