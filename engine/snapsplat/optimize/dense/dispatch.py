"""Selection of the backend that runs a fused optimization step."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from snapsplat.core.progress import Progress
from snapsplat.core.views import LoadedImage
from snapsplat.ops.backend import OptionalBackend
from snapsplat.ops.cpu.threads import Float32Array
from snapsplat.ops.devices import CPU
from snapsplat.optimize.dense import numba_impl
from snapsplat.optimize.dense.dataset import pack_target
from snapsplat.optimize.dense.schedule import Schedule
from snapsplat.optimize.dense.step_params import pack_step_params
from snapsplat.optimize.dense.table import EXP_AVG, EXP_AVG_SQ, Table, create_table
from snapsplat.rasterizer.probe import PROBE_CAMERA, PROBE_NEAR_PLANE, assert_similar, create_probe_gaussians

type StepFunction = Callable[[Table, Float32Array, Tensor], Tensor]


def _probe_triton_step(device: torch.device) -> None:
    """Raise unless one Triton step on a tiny scene gives the gradients and statistics of the numba step."""
    from snapsplat.optimize.dense import triton_impl

    pixels = np.random.default_rng(0).integers(256, size=(PROBE_CAMERA.height, PROBE_CAMERA.width, 3), dtype=np.uint8)
    target = torch.from_numpy(pack_target(LoadedImage("probe", PROBE_CAMERA, pixels)))
    options = Schedule(1, 1, 1, PROBE_CAMERA.width, 3).get_step_options(0.5, step=0, view_count=100)
    params = pack_step_params(PROBE_CAMERA, PROBE_NEAR_PLANE, np.ones(3, np.float32), options)
    expected = create_table(create_probe_gaussians(sh_count=16))
    actual = expected.to(device, copy=True)
    statistics = triton_impl.run_step(actual, params, target.to(device))
    assert_similar("statistics", statistics, numba_impl.run_step(expected, params, target))
    assert_similar("gradients", actual[:, EXP_AVG:EXP_AVG_SQ], expected[:, EXP_AVG:EXP_AVG_SQ])
    assert_similar("parameters", actual[:, :EXP_AVG], expected[:, :EXP_AVG])


TRITON_STEP = OptionalBackend("Triton", "dense optimization runs on the CPU", _probe_triton_step)


def select_step_backend(device: torch.device, progress: Progress) -> tuple[StepFunction, torch.device]:
    """Return the step function for `device`, and the device on which it needs the table."""
    if TRITON_STEP.is_available(device):
        from snapsplat.optimize.dense import triton_impl

        return triton_impl.run_step, device
    TRITON_STEP.report_fallback(device, progress)
    return numba_impl.run_step, CPU
