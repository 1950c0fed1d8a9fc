"""File system and process utilities."""
