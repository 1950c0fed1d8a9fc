"""Perceptual image losses."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from snapsplat.core.errors import InputError
from snapsplat.ops.image import box_blur

Image = Float[Tensor, "3 h w"]

LPIPS_BACKBONE = "timm/vgg16.tv_in1k"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
VGG_BLOCKS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # convolution indices between pooling layers


def compute_ssim_loss(a: Image, b: Image) -> Tensor:
    """Return 1 - SSIM, with 7 x 7 box windows, for images in the range 0 to 1."""
    return 1 - compute_ssim_map(a, b, lambda maps: box_blur(maps, 3)).mean()


def compute_ssim_map(a: Image, b: Image, blur: Callable[[Tensor], Tensor]) -> Image:
    """Return the SSIM per pixel and channel. `blur` averages the last two dimensions over the window."""
    mean_a, mean_b, square_sum, product = blur(torch.stack([a, b, a * a + b * b, a * b]))
    mean_product, mean_square_sum = mean_a * mean_b, mean_a.square() + mean_b.square()
    numerator = (2 * mean_product + 1e-4) * (2 * (product - mean_product) + 9e-4)
    denominator = (mean_square_sum + 1e-4) * (square_sum - mean_square_sum + 9e-4)
    return numerator / denominator


def create_lpips_loss(device: torch.device) -> Callable[[Image, Image], Tensor]:
    """Return an LPIPS loss with uniform channel weights. The VGG-16 weights are downloaded on first use."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise InputError("LPIPS needs the `train` extra; install it, or use --perceptual ssim") from error
    from safetensors import safe_open

    with safe_open(hf_hub_download(LPIPS_BACKBONE, "model.safetensors"), "pt") as file:
        blocks = [
            [[file.get_tensor(f"features.{k}.{kind}").to(device) for kind in ("weight", "bias")] for k in block]
            for block in VGG_BLOCKS
        ]

    def compute_lpips(a: Image, b: Image) -> Tensor:
        mean, std = a.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
        features, loss = (torch.stack([a, b]) - mean) / std, a.new_zeros(())
        for block in blocks:
            for weight, bias in block:
                features = torch.conv2d(features, weight, bias, padding=1).relu()
            loss = loss + torch.sub(*normalize(features, dim=1)).square().sum(0).mean() / len(blocks)
            features = torch.max_pool2d(features, 2)
        return loss

    return compute_lpips
