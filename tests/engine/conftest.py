"""Fixtures that the tests of fusion, decoding, optimization and the pipeline share."""

import pytest

import snapsplat
from metrics import create_capture
from synthetic import create_camera


@pytest.fixture(scope="session")
def three_view_capture(tmp_path_factory):
    """The synthetic scene at 192 x 144 pixels, from azimuths of -10, 0 and 10 degrees."""
    cameras = [create_camera(degrees, (192, 144)) for degrees in (-10, 0, 10)]
    return create_capture(tmp_path_factory.mktemp("capture"), cameras)


@pytest.fixture(scope="session", params=[None, "none"], ids=["shipped weights", "analytic"])
def three_view_reconstruction(request, three_view_capture):
    """`three_view_capture` at a working resolution of 96 x 72 pixels."""
    settings = snapsplat.Settings(resolution=96, device="cpu", weights=request.param)
    return snapsplat.Reconstruction(three_view_capture, settings)
