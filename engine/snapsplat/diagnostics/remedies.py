"""Commands that the checks suggest."""

import sys
from importlib.util import find_spec


def format_install_command(*arguments: str) -> str:
    """Return the command that installs into this interpreter. An engine that Blender installed has no pip."""
    installer = (
        f'"{sys.executable}" -m pip install' if find_spec("pip") else f'uv pip install --python "{sys.executable}"'
    )
    return f"{installer} {' '.join(arguments)}"
