"""Import captures and splat files into the scene, and export splats and batch shots."""
