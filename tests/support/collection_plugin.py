"""A pytest plugin. The root's __init__.py belongs to the Blender extension: pytest must not import it as a package."""

import pytest


def pytest_collect_directory(path, parent):
    return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None
