"""Structure from motion: feature matching, COLMAP's mapper, bundle adjustment and gravity alignment."""
