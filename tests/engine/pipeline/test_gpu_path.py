"""Whole jobs on the GPU's code path, without a GPU: interpreted, counted, and compiled ahead of time."""

import itertools
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from metrics import compute_psnr, create_capture
from snapsplat import Reconstruction, Settings, render
from snapsplat.ops.backend import OptionalBackend
from snapsplat.ops.elementwise import dispatch
from snapsplat.stereo import solve
from snapsplat.stereo.patchmatch import PyramidPass, estimate_depth_maps
from synthetic import create_camera
from triton_support import ARCHITECTURES, record_launches, run_interpreted

IMAGE_SIZE = 128, 64
SETTINGS = Settings(device="cpu", resolution=64)
needs_interpreter = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="another test runs it interpreted"
)


@pytest.fixture(autouse=True)
def add_benchmarks_to_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")


def create_arc_capture(directory, view_count):
    return create_capture(directory, [create_camera(6 * i - 3 * view_count, IMAGE_SIZE) for i in range(view_count)])


def test_jobs_in_a_child_process():
    run_interpreted(__file__, "simulated")


@needs_interpreter
@pytest.mark.parametrize(("view_count", "limit"), [(2, 2500), (5, 4000)])
def test_a_simulated_feed_forward_pass_stays_within_its_operation_count(tmp_path, view_count, limit):
    from operation_count import OperationCounter

    capture, counter = create_arc_capture(tmp_path, view_count), OperationCounter(torch.device("cpu"))
    Reconstruction(capture, SETTINGS)  # loads the weights
    with counter.count_operations():
        result = Reconstruction(capture, replace(SETTINGS, resolution=128))
        result.decode(SETTINGS.subpixel, SETTINGS.sparsity)
    assert result.view_count == view_count
    assert limit / 4 < counter.operation_count <= limit


@needs_interpreter
def test_a_simulated_reconstruction_matches_the_cpu(tmp_path, monkeypatch):
    from gpu_simulation import simulate_gpu

    passes = [PyramidPass(1, True, 1)]  # further passes run the same kernels
    monkeypatch.setattr(solve, "estimate_depth_maps", partial(estimate_depth_maps, passes=passes))
    capture, camera = create_arc_capture(tmp_path, 2), create_camera(-3, IMAGE_SIZE)

    def render_results():
        reconstruction = Reconstruction(capture, SETTINGS)
        results = [reconstruction.decode(subpixel, 0.02) for subpixel in (2, 4)]
        monkeypatch.setattr(reconstruction, "check_fit", lambda splats, _: splats)  # saves two interpreted renders
        return [*results, reconstruction.refine(1, 1, steps=1)]

    expected = render_results()
    with simulate_gpu(), pytest.MonkeyPatch.context() as patch:
        # Only the generated kernels run their probes, which compare each with torch on its real arguments.
        patch.setattr(OptionalBackend, "is_available", lambda b, device: not (b._variant and b.get_failure(device)))
        patch.setattr(dispatch, "_variants", variants := {})
        actual = render_results()
    failures = {v.backend.consequence: v.backend.get_failure(d) for v in variants.values() for d in v.failed_devices}
    assert len(variants) > 30 and not failures
    for pair in zip(actual, expected, strict=True):
        assert compute_psnr(*(render(splats, camera, device="cpu") for splats in pair)) > 40


def test_the_generated_kernels_compile(tmp_path, monkeypatch):
    """All are made of the same few operations, so each is compiled for one of the architectures."""
    triton = pytest.importorskip("triton")

    def launch_and_decline(variant, device, arguments):
        dispatch.flatten_argument(arguments, 0, leaves := [])
        variant._get_kernel(arguments).launch(leaves)

    monkeypatch.setattr("snapsplat.ops.devices.LAUNCH_BOUND_DEVICE_TYPES", {"cpu"})
    monkeypatch.setattr(dispatch.ELEMENTWISE_FUSION.backend, "is_available", lambda _: True)
    monkeypatch.setattr(dispatch._Variant, "select_kernel", launch_and_decline)
    monkeypatch.setattr(dispatch, "_variants", {})
    with record_launches() as launches:
        Reconstruction(create_arc_capture(tmp_path, 2), SETTINGS).decode(4, 0.02)
    assert len(launches) > 30
    for (source, options), architecture in zip(launches.values(), itertools.cycle(ARCHITECTURES)):
        target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
        assert triton.compile(source, target, options).asm["cubin"].startswith(b"\x7fELF")
