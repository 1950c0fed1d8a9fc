"""One reader per camera file format. `dispatch` detects the format."""
