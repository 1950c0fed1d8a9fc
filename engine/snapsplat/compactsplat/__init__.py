"""CompactSplat: the quadtree and the attribute field."""
