"""Monocular depth estimation with a Depth Anything model."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForDepthEstimation, PreTrainedModel
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from snapsplat.core.errors import InputError
from snapsplat.core.views import LoadedImage
from snapsplat.ops.posed_image import PosedImage

MODEL_INPUT_SIZE_PX = 518  # side of the square images on which the model was trained


@lru_cache(1)
def load_model(name: str, device: torch.device) -> PreTrainedModel:
    """Load the model `name` from the Hugging Face cache, and download it only if it is not cached."""
    for local_files_only in (True, False):
        try:
            model = AutoModelForDepthEstimation.from_pretrained(
                name, local_files_only=local_files_only, use_safetensors=True
            )
        except OSError as error:
            load_error = error
        else:
            return model.to(device).eval()
    raise InputError(
        f"{name}: the model could not be downloaded; run once with network access, "
        "or set prior to a directory of depth maps"
    ) from load_error


@torch.no_grad()
def predict_disparity(model: PreTrainedModel, loaded_image: LoadedImage) -> NDArray[np.float32]:
    """Return relative disparity with about MODEL_INPUT_SIZE_PX^2 pixels. The sky, which the model sets to 0, is NaN."""
    size, patch_size = np.array([loaded_image.camera.width, loaded_image.camera.height]), model.config.patch_size
    patch_counts = np.round(size * MODEL_INPUT_SIZE_PX / np.sqrt(size.prod()) / patch_size).clip(1).astype(int)
    width, height = (patch_counts * patch_size).tolist()
    image = PosedImage.from_loaded_image(loaded_image, width, height, model.device).image
    mean, std = image.new_tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD])[..., None, None]
    disparity = model(pixel_values=((image - mean) / std)[None]).predicted_depth[0]
    return disparity.where(disparity > 0, torch.nan).cpu().numpy()
