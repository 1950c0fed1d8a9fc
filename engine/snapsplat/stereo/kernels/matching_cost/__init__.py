"""The multi-view matching cost of slanted planes: bilateral NCC, color distance and geometric consistency."""
