"""The dense optimizer on the synthetic scene, with exact depth maps for its keyframes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from metrics import compute_psnr
from progress_recorder import ProgressRecorder
from snapsplat.core.views import LoadedImage
from snapsplat.fusion.free_space import FreeSpace
from snapsplat.ops.gaussians import Gaussians
from snapsplat.ops.image import create_pixel_centers
from snapsplat.ops.posed_image import DepthView, PosedImage, to_uint8_image
from snapsplat.ops.surfels import create_surface_gaussians
from snapsplat.optimize.dense import dataset, numba_impl
from snapsplat.optimize.dense.initialization import fill_holes
from snapsplat.optimize.dense.optimizer import DenseOptimizer
from snapsplat.optimize.dense.schedule import Schedule, plan_schedule
from snapsplat.optimize.dense.size_limit import limit_apparent_size
from snapsplat.rasterizer.rendering import render_gaussians
from synthetic import create_camera, trace_scene

CPU, SIZE, NEAR_PLANE = torch.device("cpu"), (64, 48), 0.1
CAMERAS = [create_camera(degrees, SIZE) for degrees in np.linspace(-33, 33, 12)]
IMAGES = [LoadedImage(str(index), camera, trace_scene(camera)[0]) for index, camera in enumerate(CAMERAS)]
SCHEDULE = Schedule(step_count=240, max_splats=3000, initial_splats=1500, long_side=64, sh_degree=0)
NOVEL_CAMERA = create_camera(1, SIZE)


def create_keyframe(image):
    inverse_depth = torch.tensor(1 / trace_scene(image.camera)[1], dtype=torch.float32)
    posed_image, planes = PosedImage.from_loaded_image(image, *SIZE, CPU), pad(inverse_depth[None], (0, 0, 0, 0, 0, 2))
    return DepthView(image, torch.ones(3, 1, 1), posed_image, planes, torch.ones_like(inverse_depth), ())


def create_draft(keyframes):
    """Return one Gaussian per unmasked pixel of `keyframes`."""
    parts = []
    for view in keyframes:
        mask = view.posed_image.mask
        coords = torch.stack(torch.broadcast_tensors(*create_pixel_centers(mask)))[:, mask]
        sigma, colors = torch.full_like(coords[0], 0.7), view.posed_image.image[:, mask]
        parts.append(create_surface_gaussians(view.camera, coords, view.planes[:, mask], sigma, sigma, colors))
    return Gaussians.concatenate(parts)


def create_training_set(images, keyframe_indices=(0, 5, 11)):
    keyframes = {index: create_keyframe(images[index]) for index in keyframe_indices}
    return dataset.TrainingSet(len(images), lambda index, _: images[index], keyframes, NEAR_PLANE, CPU)


def optimize_images(images, progress=None):
    training_set = create_training_set(images)
    draft = create_draft(training_set.keyframes.values())
    optimizer = DenseOptimizer(training_set, SCHEDULE, draft, progress or ProgressRecorder())
    while not optimizer.is_finished:
        optimizer.run_step()
    return optimizer


def compute_novel_psnr(optimizer):
    image = render_gaussians(optimizer.export().gaussians, NOVEL_CAMERA, NEAR_PLANE).color
    return compute_psnr(to_uint8_image(image), trace_scene(NOVEL_CAMERA)[0])


@pytest.fixture(scope="module")
def clean_optimizer():
    return optimize_images(IMAGES)


def test_the_result_fits_a_novel_view_within_its_budget_and_without_needles(clean_optimizer):
    scales = clean_optimizer.export().gaussians.scales.sort(1).values
    assert compute_novel_psnr(clean_optimizer) > 28
    assert SCHEDULE.initial_splats < len(scales) <= SCHEDULE.max_splats
    assert (scales[:, 2] / scales[:, 1]).max() < 10.01


def test_exposure_and_white_balance_are_fitted_per_image():
    gains = np.exp(np.array([[0.2, 0.15, 0.1], [-0.2, -0.15, -0.1]] * 6))
    images = [
        replace(image, pixels=(image.pixels * gain).clip(0, 255).astype(np.uint8))
        for image, gain in zip(IMAGES, gains, strict=True)
    ]
    unfitted_psnr = np.mean([compute_psnr(a.pixels, b.pixels) for a, b in zip(images, IMAGES, strict=True)])
    assert optimize_images(images).psnr > unfitted_psnr + 5


def test_masked_pixels_leave_no_splats():
    def mask_image(image):
        is_ball = image.pixels[..., 0].astype(int) - image.pixels[..., 2] > 50
        return replace(image, mask=is_ball)

    optimizer = optimize_images([mask_image(image) for image in IMAGES])
    alpha = render_gaussians(optimizer.export().gaussians, NOVEL_CAMERA, NEAR_PLANE).alpha
    assert alpha[20:28, 28:36].min() > 0.9
    assert alpha[:, :12].mean() < 0.05


def test_a_region_that_no_keyframe_sees_gets_initial_gaussians():
    training_set = create_training_set(IMAGES, keyframe_indices=(0, 1))
    keyframes = list(training_set.keyframes.values())
    patches = Gaussians.concatenate(fill_holes(training_set, FreeSpace(keyframes), create_draft(keyframes), 64))
    assert len(patches) > 0
    assert patches.means[:, 0].max() < 0  # the keyframes stand on the left and look to the right


def test_a_large_distant_splat_beside_a_camera_does_not_veil_its_image():
    mean = NOVEL_CAMERA.pose[:3] @ [10, 0, 0.2, 1]  # far to the right, and barely in front
    arrays = [mean], [[5, 5, 5]], [[1, 0, 0, 0]], [0.9], [[[1, 1, 1]]]
    sky = Gaussians(*(torch.tensor(np.array(array), dtype=torch.float32) for array in arrays))
    assert render_gaussians(sky, NOVEL_CAMERA, NEAR_PLANE).alpha.mean() > 0.1
    assert render_gaussians(limit_apparent_size(sky, CAMERAS), NOVEL_CAMERA, NEAR_PLANE).alpha.max() < 0.01


def test_the_image_cache_stays_within_its_bound(monkeypatch):
    image_bytes = 4 * SIZE[0] * SIZE[1]
    monkeypatch.setattr(dataset, "CACHE_BYTES", 3 * image_bytes)
    training_set = create_training_set(IMAGES)
    for index in [*range(12), *range(12)]:
        assert training_set.get_target(index, 64).windows[0, 0, 0, 0] == IMAGES[index].pixels[0, 0, 0]
    assert training_set.nbytes == 3 * image_bytes


def test_running_out_of_memory_lowers_the_budget_and_loses_no_progress(monkeypatch, clean_optimizer):
    run_step, progress = numba_impl.run_step, ProgressRecorder()

    def run_limited_step(table, *arguments):
        if table[:, 0].numel() > 2500:
            raise torch.OutOfMemoryError
        return run_step(table, *arguments)

    monkeypatch.setattr(numba_impl, "run_step", run_limited_step)
    optimizer = optimize_images(IMAGES, progress)
    assert len(optimizer.export().gaussians) <= 2500
    assert "memory limits the result" in progress.text
    assert compute_novel_psnr(optimizer) > compute_novel_psnr(clean_optimizer) - 1.5


def test_the_standard_schedule_grows_slower_than_the_view_count():
    small, large = (plan_schedule(view_count, "standard", 1024) for view_count in (300, 3000))
    assert small.step_count < large.step_count < 10 * small.step_count
    assert large.step_count > 3000  # every view is used
    assert large.max_splats <= 600_000
