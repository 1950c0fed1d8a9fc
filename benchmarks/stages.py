"""The engine's warm times per stage, for 2 views at 256 px and 5 at 1024 px, or for the captures that are named.

python benchmarks/stages.py DIRECTORY [CAPTURE ...] [--device cuda] [--refine STEPS] [--count]

The inputs are made once, into DIRECTORY. On a GPU it adds the peak memory, and how far the results are from the CPU's.
--count gives the operations of the GPU's code path in place of milliseconds, on either device: torch operations other
than views, transfers and Triton launches.
"""

import tuned  # noqa: F401

# isort: split
import argparse
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from interface_inputs import ensure_input
from operation_count import OperationCounter

import snapsplat
from snapsplat import Camera, Capture, Reconstruction, Settings, Splats
from snapsplat.core.camera_path import interpolate_camera
from snapsplat.ops.gaussians import Gaussians
from snapsplat.optimize.dense.dataset import TrainingSet
from snapsplat.optimize.dense.optimizer import DenseOptimizer
from snapsplat.optimize.dense.schedule import Schedule
from snapsplat.pipeline.coordinates import to_local_gaussians
from snapsplat.pipeline.training_images import TrainingImages
from snapsplat.rasterizer.rendering import render_gaussians
from snapsplat.splat_sap.gaussian_plane.renderer import create_plane_renderer

Meter = Callable[[], float]
DENSE_STEP_COUNT = 3
DENSE_STEP_SCHEDULE = Schedule(step_count=1000, max_splats=200, initial_splats=200, long_side=32, sh_degree=3)


def get_milliseconds() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1000 * time.perf_counter()


class StageTimer(snapsplat.Progress):
    def __init__(self, meter: Meter) -> None:
        self.meter, self.elapsed, self.stage, self.stage_start = meter, Counter(), "Loading images", meter()

    def step(self, stage: str, done: int = 0, total: int = 0) -> None:
        if stage != self.stage:
            self.elapsed[self.stage] += self.meter() - self.stage_start
            self.stage, self.stage_start = stage, self.meter()


def measure_median(function: Callable[[], object], meter: Meter) -> float:
    readings = [meter()]
    for _ in range(5):
        function()
        readings.append(meter())
    return float(np.median(np.diff(readings)))


def measure_rasterization(splats: Splats, camera: Camera, device: torch.device, meter: Meter) -> dict[str, float]:
    arrays = splats.means, splats.scales, splats.rotations, splats.opacities, splats.sh
    tensors = [torch.tensor(array, device=device, requires_grad=True) for array in arrays]

    def render_color() -> torch.Tensor:
        return render_gaussians(Gaussians(*tensors), camera.with_origin(splats.origin), 1e-3).color

    both = measure_median(lambda: torch.autograd.grad(render_color().square().sum(), tensors), meter)
    return {
        "Rasterizing the draft": measure_median(torch.no_grad()(render_color), meter),
        "with the backward pass": both,
    }


def measure_feed_forward(
    capture: Capture, settings: Settings, meter: Meter
) -> tuple[Reconstruction, Splats, dict[str, float]]:
    """Return the reconstruction, its draft, and the reading of `meter` for each stage and in total."""
    timer = StageTimer(meter)
    result = Reconstruction(capture, settings, timer)
    timer.step("Decoding")
    draft = result.decode(settings.subpixel, settings.sparsity)
    timer.step("")
    return result, draft, {**timer.elapsed, "**Feed-forward, in all**": timer.elapsed.total()}


def count_stages(capture: Capture, settings: Settings) -> dict[str, float]:
    """Return operation counts. Those of a dense step do not depend on its size, so it runs on a tiny scene."""
    device = torch.device(settings.device)
    counter = OperationCounter(device)
    small = Reconstruction(capture, replace(settings, resolution=64))
    small.decode(settings.subpixel, settings.sparsity)  # the first pass in a process runs probes and loads the weights
    with counter.count_operations():
        result, _, rows = measure_feed_forward(capture, settings, lambda: counter.operation_count)
        rows["Feed-forward: host synchronizations"] = counter.synchronization_count
        start_count = counter.operation_count
        result.decode(settings.subpixel, settings.sparsity)
        rows["A sparsity step"] = counter.operation_count - start_count

        views, draft = small.geometry.views, to_local_gaussians(small.decode(1, 0.5), small.geometry, device)
        images = TrainingImages(capture.views, small.geometry)
        dataset = TrainingSet(len(views), images.load_image, dict(enumerate(views)), small.geometry.near_plane, device)
        optimizer, step_counts = DenseOptimizer(dataset, DENSE_STEP_SCHEDULE, draft), []
        for _ in range(DENSE_STEP_COUNT):
            counter.operation_count = counter.synchronization_count = 0
            optimizer.run_step()
            step_counts.append((counter.operation_count, counter.synchronization_count))
    # The minimum excludes the exposure update that ends an epoch.
    rows["A dense optimization step"], rows["A dense step: host synchronizations"] = min(step_counts)
    return rows


def time_stages(capture: Capture, settings: Settings) -> dict[str, float]:
    """Return milliseconds, and on a GPU also peak memory and the PSNR against the CPU's result."""
    settings, meter = settings.resolve_few_view_defaults(), get_milliseconds
    novel_camera, cuda = interpolate_camera([view.camera for view in capture.views[:2]], 0.5), settings.device == "cuda"
    Reconstruction(capture, settings).create_splats(replace(settings, refine=min(10, settings.refine or 0)))
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    result, draft, rows = measure_feed_forward(capture, settings, meter)
    if cuda:
        rows["its peak GPU memory, MB"] = torch.cuda.max_memory_allocated() / 1e6
    start_time = meter()
    refined = result.create_splats(settings)
    rows[f"Refining, {settings.refine} steps"] = meter() - start_time
    rows["A sparsity step"] = measure_median(lambda: result.decode(settings.subpixel, settings.sparsity), meter)
    renderer, focal = create_plane_renderer(result.geometry, settings), novel_camera.fx * 1280 / novel_camera.width
    camera_720p = Camera(1280, 720, focal, focal, 640, 360, novel_camera.pose)
    rows["A 1280 x 720 view through the plane"] = measure_median(lambda: renderer.render_uint8(camera_720p), meter)
    rows |= measure_rasterization(draft, capture.views[0].camera, result.device, meter)
    if cuda:
        rows["Peak GPU memory, MB"] = torch.cuda.max_memory_allocated() / 1e6
        cpu = Reconstruction(capture, replace(settings, device="cpu"))
        for name, splats, steps in ("Draft", draft, 0), ("Result", refined, settings.refine):
            compared_splats = splats, cpu.create_splats(replace(settings, refine=steps))
            rows[f"{name} against the CPU's, dB"] = cv2.PSNR(
                *(snapsplat.render(s, novel_camera, device="cpu") for s in compared_splats)
            )
    return rows | {"Thousands of splats in the draft": len(draft) / 1000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("captures", nargs="*", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--refine", type=int, default=Settings().resolve_few_view_defaults().refine)
    parser.add_argument("--count", action="store_true")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    paths = options.captures or [ensure_input(options.directory, name) for name in ("small", "medium")]
    settings = Settings(device=options.device, refine=options.refine)
    measure_stages = count_stages if options.count else time_stages
    columns = [measure_stages(snapsplat.read_capture(path), settings) for path in paths]
    print(f"| {'Operations' if options.count else 'Milliseconds'} |", *(f"{path.name} |" for path in paths))
    print("|---" * (len(paths) + 1) + "|")
    for name in columns[0]:
        print(f"| {name} |", *(f"{column[name]:,.0f} |" for column in columns))


if __name__ == "__main__":
    main()
