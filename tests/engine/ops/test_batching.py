"""The GPU's code path, with stacked views and pooling, against the CPU's, both run on the CPU."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.views import LoadedImage
from snapsplat.decode.decoder import Decoder
from snapsplat.decode.network import SplatNetwork
from snapsplat.fusion.free_space import FreeSpace
from snapsplat.fusion.fuse import fuse_views
from snapsplat.networks.weights import load_network
from snapsplat.ops import batching, devices
from snapsplat.ops.devices import CPU
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.image import box_blur, downsample_2x, max_filter, min_filter, pad_replicate
from snapsplat.stereo.ground_plane import project_plane
from snapsplat.stereo.patchmatch import PyramidPass, estimate_depth_maps
from snapsplat.stereo.solve import estimate_geometry
from synthetic import create_camera, trace_scene

CAMERAS = [
    create_camera(-9, (70, 51)),
    create_camera(0, (70, 51)),
    create_camera(8, (70, 51)),
    create_camera(15, (49, 66)),
]


@pytest.fixture(scope="module")
def geometry():
    images = [LoadedImage(str(i), camera, trace_scene(camera)[0]) for i, camera in enumerate(CAMERAS)]
    geometry = estimate_geometry(Path(), images, 70, CPU, NULL_PROGRESS)
    # The first three views share a batch, whose neighbors have two sizes.
    neighbors = (1, 3), (2, 3), (0, 3), (2,)
    return replace(geometry, views=[replace(v, neighbors=n) for v, n in zip(geometry.views, neighbors, strict=True)])


def get_floor_plane(geometry):
    return torch.tensor([0, 0, 1, geometry.center[2] / geometry.unit]).double().numpy()


def run_both_paths(function, monkeypatch):
    expected = function()
    monkeypatch.setattr(devices, "LAUNCH_BOUND_DEVICE_TYPES", {"cpu"})
    return function(), expected


@pytest.mark.parametrize("shape", [(7, 10), (2, 3, 1, 13)])
def test_pooling_gives_the_same_filters(shape, monkeypatch):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0))

    def apply_filters():
        extremes = [f(maps, r) for f in (min_filter, max_filter) for maps in (values, values > 0.1) for r in (1, 6)]
        pyramids = [downsample_2x(values, op, 2) for op in (None, torch.minimum, torch.maximum)]
        return [*extremes, *pyramids, box_blur(values, 2), pad_replicate(values, 0, 1, 2, 3)]

    torch.testing.assert_close(*run_both_paths(apply_filters, monkeypatch))


def test_batched_stereo_gives_the_same_depths(geometry, monkeypatch):
    images, neighbors = [view.posed_image for view in geometry.views], [view.neighbors for view in geometry.views]
    depth_ranges = [
        r._replace(near=r.near * scale) for r, scale in zip(geometry.depth_ranges, (1, 4, 1, 1), strict=True)
    ]
    passes = PyramidPass(2, True, 1), PyramidPass(1, False, 1)

    def estimate_depths():
        ground_plane = get_floor_plane(geometry)
        estimates = estimate_depth_maps(images, neighbors, depth_ranges, NULL_PROGRESS, passes, (), ground_plane)
        return [estimate.planes[0] for estimate in estimates]

    for actual, expected in zip(*run_both_paths(estimate_depths, monkeypatch), strict=True):
        # Rounding selects another of two nearly equal hypotheses in some pixels.
        assert ((actual / expected - 1).abs() < 0.01).float().mean() > 0.95


@pytest.mark.parametrize(("max_batch_pixel_count", "subpixel"), [(10**6, 2), (8000, 2), (10**6, 4)])
@torch.no_grad()
def test_batched_fusion_and_decoding_give_the_same_gaussians(geometry, max_batch_pixel_count, subpixel, monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_PIXEL_COUNT", max_batch_pixel_count)
    # The shipped weights have no attention, so its stages keep their random initial values.
    torch.manual_seed(0)
    network, floor = SplatNetwork(attention=True).eval(), get_floor_plane(geometry)
    network.load_state_dict(load_network("splats", SplatNetwork, None, CPU).state_dict(), strict=False)
    views = [replace(view, ground_coefficients=project_plane(floor, view.camera)) for view in geometry.views]

    def decode_gaussians():
        free_space = FreeSpace(views)
        visibilities = fuse_views(views, free_space, NULL_PROGRESS)
        decoder = Decoder(views, visibilities, free_space)
        surface = decoder.decode_surface(network(views, visibilities), subpixel, 0.3 / subpixel)[0]
        gaussians = Gaussians.concatenate([surface, decoder.fill_layer])
        assert len(gaussians) == decoder.count_splats(subpixel, 0.3 / subpixel)
        return torch.cat(
            [gaussians.means, gaussians.scales, gaussians.rotations, gaussians.sh[0], gaussians.opacities[:, None]], 1
        )

    actual, expected = run_both_paths(decode_gaussians, monkeypatch)
    assert len(actual) == pytest.approx(len(expected), rel=0.002)
    # The order of the Gaussians differs, so each is compared with the nearest.
    distances = torch.cdist(expected[::7].double(), actual.double()).amin(1)
    assert (distances < 0.01).float().mean() > 0.99
