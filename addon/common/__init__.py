"""Stored properties, preferences and utilities that the other add-on packages share."""

REGISTERED_MODULES = ("preferences", "properties")
