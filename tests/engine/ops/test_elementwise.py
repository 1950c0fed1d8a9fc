"""Generated Triton kernels against the torch functions that they are traced from."""

import pytest
import torch
from torch.nn.functional import threshold

from progress_recorder import ProgressRecorder
from snapsplat.ops import image
from snapsplat.ops.elementwise import dispatch
from snapsplat.ops.elementwise.dispatch import fuse_elementwise, report_fusion_fallbacks
from triton_support import get_triton_device, run_interpreted


@fuse_elementwise(vectors=1)
def apply_arithmetic(vectors, counts, mask, scale, unused):
    (x, y, z), positive = vectors, vectors.abs() + 0.1
    copy = vectors * 1
    copy[1:].addcmul_(x, mask).clamp_(-1, scale)
    copy[0] = -z
    return [
        torch.stack([torch.atan2(y, x), torch.hypot(x, y), x.copysign(y), x.lerp(y, z), torch.add(x, y, alpha=scale)]),
        torch.cat([positive.sqrt(), positive.rsqrt(), positive.log(), positive.log1p(), positive.reciprocal()]),
        torch.cat([vectors.exp(), vectors.expm1(), vectors.tanh(), vectors.sin(), vectors.cos(), vectors**3, copy]),
        torch.cat([vectors.floor(), vectors.round(), vectors.frac(), vectors.sign(), threshold(vectors, 0, torch.inf)]),
        (
            vectors.sum(0),
            vectors.amax(0),
            vectors.amin(0),
            torch.where(mask, x, 2),
            y.masked_fill(~mask, 1),
            1 / scale - x,
        ),
        (counts // 3 + counts % 4 * x.long(), counts.maximum(y.long()) / 2),
        ((x < y) & mask | (z >= 0.5), (counts == 3).maximum(x > 0), (counts != 3).minimum(x <= 0)),
    ]


@fuse_elementwise(maps=1)
def apply_samplers(maps, u, v):
    return image.create_nearest_sampler(u, v, MapSize)(maps), image.sample_image(maps, u, v)


@fuse_elementwise(maps=1)
def apply_filters(maps):
    u, v = image.create_pixel_centers(maps)
    return image.box_blur(maps, 2) * u + v, image.min_filter(maps, 1), image.get_shifted_maps(maps, 1, 2)[2]


@fuse_elementwise(maps=1)
def apply_pyramid(maps, mask):
    return image.downsample_2x(maps), image.downsample_2x(mask, torch.maximum)


class MapSize:
    height, width = 5, 11


def create_random(device, *shape):
    """Return values from -3 to 3, with transposed strides."""
    values = torch.rand(shape[::-1], generator=torch.Generator().manual_seed(sum(shape)))
    return (6 * values - 3).to(device).permute(*reversed(range(len(shape))))


@pytest.fixture
def device(monkeypatch):
    """The device on which kernels run. The interpreter's CPU counts as a GPU, so that it runs the probes."""
    device = torch.device(get_triton_device())
    monkeypatch.setattr(dispatch.OptionalBackend, "is_available", lambda backend, _: not backend.get_failure(device))
    monkeypatch.setattr(dispatch, "_variants", {})
    return device


def assert_fused_equals_unfused(function, *arguments):
    expected = dispatch._call_unfused(function, *arguments)
    torch.testing.assert_close(function(*arguments), expected, rtol=1e-4, atol=1e-4)
    assert all(variant._kernel and not variant.failed_devices for variant in dispatch._variants.values())


@pytest.mark.parametrize("shape", [(2, 7, 19), (1, 1, 1), (2, 0, 3)])
def test_triton_arithmetic_matches_torch(device, shape):
    counts, mask = (9 + 2 * create_random(device, *shape)).byte().long(), create_random(device, shape[1], 1) > 0
    assert_fused_equals_unfused(apply_arithmetic, create_random(device, 3, *shape), counts, mask, 1.5, None)
    assert len(dispatch._variants) == all(shape)


def test_triton_samplers_and_filters_match_torch(device):
    maps, (u, v) = create_random(device, 3, 2, 5, 11), 3 + 4 * create_random(device, 2, 2, 6, 9)
    assert_fused_equals_unfused(apply_samplers, maps, u, v)
    assert_fused_equals_unfused(apply_filters, maps)
    assert_fused_equals_unfused(apply_pyramid, maps, maps[0] > 2)
    assert len(dispatch._variants) == 3


def test_triton_is_not_used_where_gradients_are_required(device):
    maps = create_random(device, 3, 5, 11).requires_grad_()
    apply_pyramid(maps, maps[0] > 0)[0].sum().backward()
    assert float(maps.grad.sum()) == pytest.approx(3 * 3 * 6)


def test_a_wrong_triton_kernel_is_replaced_and_reported(device, monkeypatch):
    from snapsplat.ops.elementwise import tracing

    monkeypatch.setitem(tracing.OPERATIONS, "maximum", tracing.OPERATIONS["minimum"])
    monkeypatch.setattr(dispatch.OptionalBackend, "_get_result_file", lambda *_: None)
    maps, progress = create_random(device, 3, 5, 11), ProgressRecorder()
    assert apply_pyramid(maps, maps[0] > 0)[1].equal(image.downsample_2x(maps[0] > 0, torch.maximum))
    (variant,), gpu = dispatch._variants.values(), torch.device("meta")  # no fallback is reported on the CPU
    variant.failed_devices.add(gpu)
    variant.backend._failures[gpu] = variant.backend.get_failure(maps.device)
    report_fusion_fallbacks(gpu, progress)
    assert "result 1 differs from its reference" in progress.text
    assert "apply_pyramid runs in plain torch" in progress.text


def test_generated_kernels_in_the_interpreter():
    run_interpreted(__file__, "triton")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_arithmetic_on_cuda(device):
    test_triton_arithmetic_matches_torch(device, (2, 70, 190))
    dispatch._variants.clear()
    test_triton_samplers_and_filters_match_torch(device)
