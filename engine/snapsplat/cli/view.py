"""`snapsplat view`: serve a splat file to the browser until the process is interrupted."""

import sys
import time
import webbrowser
from argparse import Namespace
from contextlib import suppress
from importlib.util import find_spec

from snapsplat.cli.progress_bar import open_progress_display
from snapsplat.core.errors import InputError
from snapsplat.diagnostics.remedies import format_install_command
from snapsplat.export.splat_reader import read_splats
from snapsplat.interface.console import escape_nonprintable, print_message
from snapsplat.viewer.scene import build_viewer_scene

POLL_INTERVAL_SECONDS = 0.5  # a signal that another thread receives does not interrupt the main thread's sleep


def view_splat_file(options: Namespace) -> None:
    if find_spec("viser") is None:
        command = format_install_command('".[view]"')
        raise InputError(f"`view` needs viser, from the `view` extra; in SnapSplat's source directory, run: {command}")
    from snapsplat.viewer.server import open_listener, serve_scene

    with open_listener(options.port) as listener:
        with open_progress_display() as progress:
            scene = build_viewer_scene(read_splats(options.input, progress=progress))
        title = escape_nonprintable(options.input.name)
        with serve_scene(scene, title, listener) as url, suppress(KeyboardInterrupt):
            print_message(url)
            print_message(f"Showing {options.input}. Press Ctrl-C to stop.", sys.stderr)
            if options.open_browser:
                webbrowser.open(url)
            while True:
                time.sleep(POLL_INTERVAL_SECONDS)
