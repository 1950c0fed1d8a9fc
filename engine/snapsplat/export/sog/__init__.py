"""PlayCanvas's SOG: a ZIP archive of lossless WebP images, with one pixel per splat, and their meta.json."""
