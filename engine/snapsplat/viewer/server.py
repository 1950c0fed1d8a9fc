"""Serve a scene with viser, on the loopback interface."""

import io
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

import numpy as np
import viser

from snapsplat.core.errors import InputError
from snapsplat.viewer.access import restrict_new_server
from snapsplat.viewer.scene import CAMERA_DISTANCE, ViewerScene

HOST = "127.0.0.1"
NEAR_PLANE = CAMERA_DISTANCE / 100


class _PrivateServer(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """Do nothing. viser would open a public tunnel at a client's request, even with its share button hidden."""

    def stop(self) -> None:
        with redirect_stdout(io.StringIO()):
            super().stop()


def open_listener(port: int) -> socket.socket:
    """Return a socket that listens on `port` of HOST, or on a free port if `port` is 0."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"--port {port} cannot be used ({reason}); omit the option to get a free port") from error


@contextmanager
def serve_scene(scene: ViewerScene, title: str, listener: socket.socket) -> Iterator[str]:
    """Serve `scene` on `listener` until the block ends, and yield the page's URL. `title` is shown as plain text."""
    token = secrets.token_urlsafe(16)
    with ExitStack() as stack:
        # viser prints a URL without the token.
        with restrict_new_server(listener, token), redirect_stdout(io.StringIO()):
            server = _PrivateServer(HOST, 0, label=title, verbose=False)
            stack.callback(server.stop)
        server.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False, control_width="small")
        server.gui.add_text("Splats", f"{len(scene.centers):,}", disabled=True)
        camera = server.initial_camera
        camera.position, camera.look_at, camera.fov = scene.camera_position, np.zeros(3), scene.fov
        camera.near, camera.far = NEAR_PLANE, scene.far_plane
        server.scene.configure_environment_map(None)  # it lights only meshes, and dims the page while it loads
        server.scene.set_background_image(np.zeros((1, 1, 3), np.uint8), "png")  # splats are fitted over black
        server.scene.add_gaussian_splats(
            "/splats", scene.centers, scene.covariances, scene.colors, scene.opacities[:, None]
        )
        yield f"http://{HOST}:{server.get_port()}/{token}/"
