"""Access control for viser's server, which by itself sends the scene to any WebSocket client, from any origin."""

import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from unittest.mock import patch

from websockets.asyncio import server
from websockets.http11 import Request, Response

# viser's client is one HTML file with inline scripts, workers and WebAssembly. It may contact only this server.
RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
}


def is_request_allowed(request: Request, token: str) -> bool:
    """Return whether the path of `request` is `token`, and its Origin, if it has one, is this server."""
    path = request.path.partition("?")[0].strip("/")
    own_origins = [f"http://{host}" for host in request.headers.get_all("Host")]
    has_own_origin = all(origin in own_origins for origin in request.headers.get_all("Origin"))
    return has_own_origin and secrets.compare_digest(ascii(path), ascii(token))


@contextmanager
def restrict_new_server(listener: socket.socket, token: str) -> Iterator[None]:
    """Make the viser server that the block starts listen on `listener`, and refuse requests without `token`.

    viser has no option for either, so its call of `websockets.asyncio.server.serve` is intercepted.
    """
    serve = server.serve

    def serve_restricted(
        handler: Any, _host: str, _port: int, process_request: Callable[..., Response | None], **options: Any
    ) -> Any:
        def check_request(connection: server.ServerConnection, request: Request) -> Response | None:
            if not is_request_allowed(request, token):
                return connection.respond(HTTPStatus.FORBIDDEN, "Open the whole URL that `snapsplat view` printed.\n")
            if response := process_request(connection, Request("/", request.headers)):
                response.headers.update(RESPONSE_HEADERS)
            return response

        return serve(handler, sock=listener, process_request=check_request, **options)

    with patch.object(server, "serve", side_effect=serve_restricted) as intercepted_serve:
        yield
    if not intercepted_serve.called:
        raise OSError("this version of viser cannot be restricted to one URL; install SnapSplat's `view` extra again")
