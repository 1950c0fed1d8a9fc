"""Network training."""
