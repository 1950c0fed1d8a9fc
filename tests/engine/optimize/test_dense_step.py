"""The fused step's backends against autograd through the reference rasterizer and a plain torch loss."""

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d, normalize, pad, smooth_l1_loss

from snapsplat.core.splats import SH_DC
from snapsplat.core.views import LoadedImage
from snapsplat.ops.gaussians import Gaussians
from snapsplat.optimize.dense import loss, numba_impl, table, update
from snapsplat.optimize.dense.dataset import pack_target
from snapsplat.optimize.dense.schedule import Schedule
from snapsplat.optimize.dense.step_params import pack_step_params
from snapsplat.rasterizer import torch_impl
from snapsplat.rasterizer.probe import PROBE_CAMERA, PROBE_NEAR_PLANE, create_probe_gaussians
from snapsplat.rasterizer.shading import compute_colors
from triton_support import ARCHITECTURES, compile_kernel, get_triton_device, run_interpreted

SIZE = PROBE_CAMERA.height, PROBE_CAMERA.width
GAIN = np.array([1.1, 1.0, 0.8], np.float32)
RNG = np.random.default_rng(0)
IMAGE = LoadedImage("a", PROBE_CAMERA, RNG.integers(250, size=(*SIZE, 3), dtype=np.uint8), RNG.random(SIZE) > 0.1)
DEPTH_LABELS = np.where(RNG.random(SIZE) > 0.5, 80, loss.COLOR_LABEL).astype(np.uint8)


def compute_reference_loss(fields, options):
    """Return the loss and the squared error for the table's parameter `fields`, one row per Gaussian."""
    means, log_scales, quats, logits, sh = fields.split([3, 3, 4, 1, 48], 1)
    sh = sh.unflatten(1, (16, 3)).transpose(0, 1)
    gaussians = Gaussians(
        means, log_scales.exp(), quats, logits[:, 0].sigmoid(), torch.cat([(sh[:1] - 0.5) / SH_DC, sh[1:]])
    )
    colors = compute_colors(gaussians, PROBE_CAMERA) ** (2 if options.emulate_blender else 1)
    tensors, eps2d = (
        (means, gaussians.scales, quats, gaussians.opacities, colors),
        1e-4 if options.emulate_blender else 0.3,
    )
    color, alpha, depth = torch_impl.rasterize_gaussians(tensors, PROBE_CAMERA, PROBE_NEAR_PLANE, eps2d)
    color = ((color + 1e-4).sqrt() if options.emulate_blender else color) * torch.tensor(GAIN)[:, None, None]
    target, mask = torch.tensor(IMAGE.pixels).permute(2, 0, 1).double() / 255, torch.tensor(IMAGE.mask)
    a, b = (pad(image, (0, -SIZE[1] % 8, 0, -SIZE[0] % 8)) for image in (torch.where(mask, color, target), target))
    mean_a, mean_b, squares, product = (avg_pool2d(values, 8) for values in (a, b, a * a + b * b, a * b))
    ssim = (2 * mean_a * mean_b + 1e-4) / (mean_a**2 + mean_b**2 + 1e-4)
    ssim = ssim * (2 * (product - mean_a * mean_b) + 9e-4) / (squares - mean_a**2 - mean_b**2 + 9e-4)
    huber = avg_pool2d(smooth_l1_loss(a, b, reduction="none", beta=loss.HUBER_BETA), 8)
    weights = 1 / (1 + (avg_pool2d((a - b).abs(), 8).mean(0).detach() / loss.OUTLIER_ERROR) ** 4)
    total = 64 * (weights * ((1 - loss.SSIM_WEIGHT) * huber - loss.SSIM_WEIGHT * ssim)).sum()
    stereo_depth = PROBE_NEAR_PLANE * 2 ** ((80 - loss.FIRST_DEPTH_LABEL) / loss.DEPTH_LABELS_PER_OCTAVE)
    depth_error = ((depth / stereo_depth - 1).abs() - loss.DEPTH_TOLERANCE).relu()
    total += options.depth_weight * depth_error[mask & torch.tensor(DEPTH_LABELS == 80)].sum()
    return total + loss.ALPHA_WEIGHT * torch.where(mask, -alpha, alpha).sum(), (a - b).square().sum()


@pytest.mark.parametrize("emulate_blender", [False, True])
@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_step_matches_the_reference(backend, emulate_blender):
    run_step, device = numba_impl.run_step, "cpu"
    if backend == "triton":
        device = get_triton_device()
        from snapsplat.optimize.dense.triton_impl import run_step
    options = Schedule(1, 1, 1, 21, 3).get_step_options(1.0, step=0, view_count=100)
    options = options._replace(emulate_blender=emulate_blender, depth_weight=0.3)
    gaussians = create_probe_gaussians(sh_count=16)
    gaussians.sh[1:] *= 0.2  # no color is clamped at 0
    gaussians.rotations.copy_(normalize(gaussians.rotations, dim=1))
    initial = table.create_table(gaussians)
    updated, target = initial.to(device, copy=True), torch.from_numpy(pack_target(IMAGE, DEPTH_LABELS)).to(device)
    statistics = run_step(updated, pack_step_params(PROBE_CAMERA, PROBE_NEAR_PLANE, GAIN, options), target).cpu()

    fields = table.read_fields(initial, 0, table.EXP_AVG).double().requires_grad_()
    total, squared_error = compute_reference_loss(fields, options)
    expected = torch.autograd.grad(total, fields)[0]
    step = (table.read_fields(updated.cpu(), 0, table.EXP_AVG) - fields).detach()
    expected[:, :3] *= fields[:, 2:3].detach() / PROBE_CAMERA.fx  # the kernel's gradient of the mean is per pixel
    gradients = table.read_fields(updated.cpu(), table.EXP_AVG, table.ADAM_FIELD_COUNT) / (1 - update.BETA1)
    for gradient, expected_gradient in zip(gradients.T, expected.T, strict=False):
        assert (gradient - expected_gradient).norm() < 3e-3 * expected_gradient.norm()
    # Adam's first step is the learning rate, against the gradient's sign. The SH coefficients descend too.
    is_significant = expected.abs() > 0.1
    assert (step * expected)[is_significant].max() < 0
    color_steps = step[:, table.COLOR : table.SH_REST][is_significant[:, table.COLOR : table.SH_REST]]
    np.testing.assert_allclose(color_steps.abs(), options.color_lr, rtol=0.02)
    assert not step[expected.abs().sum(1) == 0].any()
    assert statistics[loss.SQUARED_ERROR] == pytest.approx(squared_error.item(), rel=1e-3)
    assert statistics[loss.PIXEL_COUNT] == 3 * IMAGE.mask.sum()


@pytest.mark.parametrize(("gray", "should_brighten"), [(0.85, True), (1.2, False)])
def test_a_clipped_region_becomes_white_at_the_mean_exposure(gray, should_brighten):
    """With a gain of 1.3, both grays match the clipped image."""
    quat, sh = torch.tensor([[1.0, 0, 0, 0]]), torch.full((1, 1, 3), (gray - 0.5) / SH_DC)
    mean = torch.tensor(PROBE_CAMERA.position + 2 * PROBE_CAMERA.pose[:3, 2]).float()[None]
    sky = table.create_table(Gaussians(mean, torch.full((1, 3), 50.0), quat, torch.tensor([0.995]), sh))
    options = Schedule(1, 1, 1, 21, 0).get_step_options(0.5, step=0, view_count=100)
    params = pack_step_params(PROBE_CAMERA, PROBE_NEAR_PLANE, np.full(3, 1.3, np.float32), options)
    white = LoadedImage("white", PROBE_CAMERA, np.full((*SIZE, 3), 255, np.uint8))
    numba_impl.run_step(sky, params, torch.from_numpy(pack_target(white)))
    expected = gray + options.color_lr * should_brighten
    np.testing.assert_allclose(table.read_fields(sky, table.COLOR, 3)[0], expected, atol=1e-4)


def test_interpreted_kernels_match_the_reference():
    run_interpreted(__file__, "test_step_matches_the_reference and triton")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_compile(architecture):
    pytest.importorskip("triton")
    from snapsplat.optimize.dense import triton_impl

    compile_kernel(triton_impl._compute_loss_gradient, architecture, num_warps=1)
    compile_kernel(triton_impl._project_table, architecture)
    compile_kernel(triton_impl._update_table, architecture)
