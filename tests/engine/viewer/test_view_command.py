"""`snapsplat view` as a process: its page in headless Chromium, its access control, its errors and its exit."""

import http.client
import io
import os
import shutil
import signal
import socket
import sys
from contextlib import closing
from dataclasses import replace
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
import viser
from PIL import Image
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import surface_splats as scene
from commands import TIMEOUT_SECONDS, start_cli, wait_until
from snapsplat import write_splats
from snapsplat.cli.entry_point import run_command
from snapsplat.core.splats import SH_DC
from snapsplat.viewer.scene import build_viewer_scene
from snapsplat.viewer.server import open_listener, serve_scene
from splat_factories import create_random_splats

FILE_NAME = "[b] &amp; **x**.ply" if os.name == "nt" else "<img src=x onerror=alert(1)> [b] &amp; **x**.ply"
TOP_COLOR, BOTTOM_COLOR, SKY_COLOR = (0.8, 0.2, 0.2), (0.2, 0.8, 0.2), (0.2, 0.2, 0.6)
CHROMIUM_ARGUMENTS = (
    *("--use-angle=swiftshader", "--enable-unsafe-swiftshader"),  # WebGL without a GPU
    *("--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
PAGE_WIDTH, PAGE_HEIGHT = 640, 300


def create_ball_splats():
    """Return a two-colored unit ball whose up vector is +x, away from the origin, inside a distant shell."""
    ball, shell = scene.create_sphere_directions(1000), scene.create_sphere_directions(150)
    colors = np.vstack([np.where(ball[:, :1] > 0, TOP_COLOR, BOTTOM_COLOR), np.tile(SKY_COLOR, (len(shell), 1))])
    center, sigmas = np.array([30.0, -20.0, 10.0]), np.repeat([0.06, 300], [len(ball), len(shell)])
    arrays = {
        "means": center + np.vstack([ball, 1500 * shell]),
        "scales": sigmas[:, None] * (1, 0.95, 0.9),
        "opacities": np.full(len(sigmas), 0.99),
        "sh": (colors[None] - 0.5) / SH_DC,
    }
    splats = create_random_splats(len(sigmas), **{name: array.astype(np.float32) for name, array in arrays.items()})
    return replace(splats, up=np.array([1.0, 0, 0]), anchor=center + np.array([0, 4, 0]))


@pytest.fixture(scope="module")
def splat_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("view") / FILE_NAME
    write_splats(create_ball_splats(), path)
    return path


@pytest.fixture(scope="module")
def url(splat_path):
    with start_cli("view", splat_path, "--no-browser") as process:
        yield process.stdout.readline().strip()


@pytest.fixture
def page():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses to run as root
    options = {"args": CHROMIUM_ARGUMENTS, "chromium_sandbox": not is_root, "timeout": 1000 * TIMEOUT_SECONDS}
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable, **options) as browser:
        page = browser.new_page(viewport={"width": PAGE_WIDTH, "height": PAGE_HEIGHT})
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        yield page


def test_the_page_shows_the_subject_upright_and_framed_and_the_file_name_as_text(url, page):
    requested_urls, masks = [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(url)
    page.get_by_text(FILE_NAME, exact=True).first.wait_for(state="attached")
    assert page.locator("img[src=x]").count() == 0
    page.add_style_tag(content="body * { visibility: hidden !important } canvas { visibility: visible !important }")

    def has_finished_drawing():
        pixels = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB")) / 255
        masks[:] = [np.abs(pixels - color).max(2) < 0.04 for color in (TOP_COLOR, BOTTOM_COLOR, SKY_COLOR)]
        return min(mask.mean() for mask in masks) > 0.08

    wait_until(has_finished_drawing)
    (top_rows, top_columns), (bottom_rows, bottom_columns) = masks[0].nonzero(), masks[1].nonzero()
    assert top_rows.max() < 0.52 * PAGE_HEIGHT and bottom_rows.min() > 0.48 * PAGE_HEIGHT
    assert 0 < top_rows.min() < 0.2 * PAGE_HEIGHT and 0.8 * PAGE_HEIGHT < bottom_rows.max() < PAGE_HEIGHT - 1
    assert (top_columns.mean(), bottom_columns.mean()) == pytest.approx((PAGE_WIDTH / 2,) * 2, abs=15)
    assert all(item.startswith((url, "blob:", "data:")) for item in requested_urls)


def fetch_response(url, path):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET", path)
        return connection.getresponse()


def open_websocket(url, origin):
    options = {"subprotocols": [f"viser-v{viser.__version__}"], "open_timeout": TIMEOUT_SECONDS, "proxy": None}
    return connect(url.replace("http:", "ws:"), origin=origin, **options)


def test_the_page_needs_the_token_and_may_contact_only_its_server(url):
    response = fetch_response(url, urlsplit(url).path)
    assert response.status == 200 and "default-src 'self'" in response.headers["Content-Security-Policy"]
    assert [fetch_response(url, path).status for path in ("/", "/index.html", "/%C3%A9/")] == [403] * 3


def test_a_websocket_needs_the_token_and_the_origin_of_the_page(url):
    own_origin = f"http://{urlsplit(url).netloc}"
    with open_websocket(url, own_origin) as websocket:
        assert websocket.recv(TIMEOUT_SECONDS)
    for target, origin in ((own_origin, own_origin), (own_origin, None), (url, "http://127.0.0.1:1"), (url, "null")):
        with pytest.raises(InvalidStatus, match="403"), open_websocket(target, origin):
            pass


def test_a_request_to_share_opens_no_tunnel(monkeypatch):
    servers, initialize = [], viser.ViserServer.__init__

    def record_server(server, *arguments, **options):
        servers.append(server)
        initialize(server, *arguments, **options)

    monkeypatch.setattr(viser.ViserServer, "__init__", record_server)
    monkeypatch.setattr(viser._viser, "ViserTunnel", lambda *_: pytest.fail("a tunnel was opened"))
    with open_listener(0) as listener, serve_scene(build_viewer_scene(create_ball_splats()), "ball", listener):
        assert servers[0].request_share_url() is None


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_it_listens_on_loopback_only_and_ctrl_c_stops_it_without_a_traceback(splat_path):
    with start_cli("view", splat_path, "--no-browser") as process:
        url = process.stdout.readline().strip()
        addresses = [tuple(connection.laddr) for connection in psutil.Process(process.pid).net_connections()]
        assert addresses == [("127.0.0.1", urlsplit(url).port)]
        assert "Ctrl-C" in process.stderr.readline()
        with open_websocket(url, None):
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=TIMEOUT_SECONDS) == ("", "")
        assert process.returncode == -signal.SIGINT


def test_a_port_that_is_taken_is_refused(splat_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert run_command(["view", str(splat_path), "--port", str(port)]) == 2
    assert f"--port {port} cannot be used" in capsys.readouterr().err


def test_a_missing_extra_is_named(splat_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "viser", None)
    assert run_command(["view", str(splat_path)]) == 2
    assert ".[view]" in capsys.readouterr().err
