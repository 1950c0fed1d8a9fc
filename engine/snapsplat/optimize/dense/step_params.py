"""The scalars of one optimization step, which kernels read from one float32 array after the camera's."""

from typing import NamedTuple

import numpy as np

from snapsplat.core.cameras import Camera
from snapsplat.ops.cpu.threads import Float32Array
from snapsplat.rasterizer.projection import CAMERA_PARAM_COUNT, MIN_EPS2D, VIEWER_EPS2D, pack_camera_params


class StepOptions(NamedTuple):
    emulate_blender: bool  # blend in linear light (a gamma of 2) and without dilation
    sh_rest_count: int  # 0, 3, 8 or 15 active coefficients
    step: int
    mean_lr: float  # pixels of this step's image
    scale_lr: float
    quat_lr: float
    opacity_lr: float
    color_lr: float
    sh_lr: float
    depth_weight: float
    cutoff: float  # a block is skipped if a Gaussian's alpha, or the transmittance, is below it in every pixel


CAMERA_POSITION, EXPOSURE_GAIN, _FIRST_OPTION = CAMERA_PARAM_COUNT, CAMERA_PARAM_COUNT + 3, CAMERA_PARAM_COUNT + 6
EMULATE_BLENDER, ACTIVE_SH_COUNT, STEP = range(_FIRST_OPTION, _FIRST_OPTION + 3)
MEAN_LR, SCALE_LR, QUAT_LR, OPACITY_LR, COLOR_LR, SH_LR, DEPTH_WEIGHT = range(STEP + 1, STEP + 8)


def pack_step_params(camera: Camera, near_plane: float, gain: Float32Array, options: StepOptions) -> Float32Array:
    """`gain` (RGB) converts a render to the exposure of the camera's image."""
    eps2d = MIN_EPS2D if options.emulate_blender else VIEWER_EPS2D
    camera_params = pack_camera_params(camera, near_plane, eps2d, options.cutoff)
    return np.array([*camera_params, *camera.position, *gain, *options], np.float32)
