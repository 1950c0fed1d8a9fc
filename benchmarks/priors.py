"""Measure Splat-SAP's point map stage on procedural scenes whose seeds are disjoint from the training seeds.

python benchmarks/priors.py chamfer [--scenes 16]   distances to the true geometry, after each step
python benchmarks/priors.py rooms [--scenes 12]     PSNR of unseen views of rooms, with good and bad priors
python benchmarks/priors.py time                    seconds per view
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.settings import Settings
from snapsplat.core.views import Capture, View
from snapsplat.networks import weights
from snapsplat.ops.posed_image import DepthView
from snapsplat.pipeline import api
from snapsplat.pipeline.reconstruction import Reconstruction
from snapsplat.procedural.priors import sample_smooth_noise, simulate_monocular_disparity
from snapsplat.procedural.scenes import ProceduralScene, generate_scene
from snapsplat.splat_sap.point_map.alignment import DepthPrior, align_prior
from snapsplat.splat_sap.point_map.control_points import compute_ray_directions
from snapsplat.splat_sap.point_map.features import create_grid_view
from snapsplat.splat_sap.point_map.network import PointMapNetwork
from snapsplat.splat_sap.point_map.refinement import predict_scale_correction, predict_translation, refine_point_maps
from snapsplat.splat_sap.point_map.sources import PriorSource, resample_prior
from snapsplat.stereo.solve import Geometry, estimate_geometry

CPU = torch.device("cpu")
FIRST_SEED = 1 << 40  # training's are below 2^31
EXACT_TREE = {"algorithm": 4}  # FLANN's single k-d tree

Map = NDArray[np.float32]
PriorGenerator = Callable[[Map, np.random.Generator], Map]
PRIORS: dict[str, PriorGenerator] = {
    "true depth": lambda depth, _: 1 / depth,
    "distorted true depth": simulate_monocular_disparity,
    "white noise": lambda depth, rng: rng.random(depth.shape, np.float32),
    "smooth noise": lambda depth, rng: sample_smooth_noise(depth.shape, 12, rng),
    "mirrored true depth": lambda depth, rng: simulate_monocular_disparity(depth[:, ::-1], rng),
}


def generate_solved_scenes(
    resolution: int, kind: str | None, image_scale: int
) -> Iterator[tuple[ProceduralScene, Geometry]]:
    for seed in count(FIRST_SEED):
        scene = generate_scene(seed, image_scale * resolution, kind=kind)
        with suppress(InputError):  # skip scenes whose views cannot be matched
            yield scene, estimate_geometry(Path("scene"), scene.inputs, resolution, CPU, NULL_PROGRESS)


def get_true_depth(scene: ProceduralScene, view: DepthView) -> Map:
    return scene.depths[[image.name for image in scene.inputs].index(view.loaded_image.name)]


def create_prior_source(scene: ProceduralScene, generate_prior: PriorGenerator) -> PriorSource:
    def read_prior(view: DepthView) -> list[DepthPrior]:
        values = generate_prior(get_true_depth(scene, view), np.random.default_rng(int(view.loaded_image.pixels.sum())))
        return [resample_prior(np.where(values == 0, np.nan, values)[..., None], view.camera, None, CPU)]

    return read_prior


def compute_chamfer_distances(scene: ProceduralScene, geometry: Geometry, maps: list[torch.Tensor]) -> list[float]:
    """Return the mean distances from the points to the ground truth and back, in percent of the median depth.

    `maps` has one inverse depth map per view. Sky pixels are excluded.
    """
    true_maps = [torch.tensor(geometry.unit / get_true_depth(scene, view)) for view in geometry.views]

    def unproject_points(depths: list[torch.Tensor]) -> Map:
        parts = [
            (compute_ray_directions(view.camera, depth) / depth)[:, true_map > 0].T.numpy() @ view.camera.pose[:3, :3].T
            + view.camera.position
            for view, depth, true_map in zip(geometry.views, depths, true_maps, strict=True)
        ]
        return np.vstack(parts).astype(np.float32) * float(true_maps[0][true_maps[0] > 0].median())

    estimated, expected = unproject_points(maps), unproject_points(true_maps)
    squared_distances = (
        cv2.flann.Index(b, EXACT_TREE).knnSearch(a[::7].copy(), 1)[1]
        for a, b in ((estimated, expected), (expected, estimated))
    )
    return [100 * float(np.sqrt(squares).mean()) for squares in squared_distances]


def measure_distances(scene: ProceduralScene, geometry: Geometry, network: PointMapNetwork) -> dict[str, list[float]]:
    views, read_prior = geometry.views, create_prior_source(scene, simulate_monocular_disparity)
    grids, rows = [create_grid_view(view) for view in views], dict[str, list[torch.Tensor]]()
    for i, view in enumerate(views):
        if (prior := align_prior(view, geometry.depth_ranges[i], read_prior(view)[0])) is None:
            return {}
        factors = predict_scale_correction(network, grids, i, prior)
        initial_map = prior.create_initial_map(factors)
        for name, depth in {
            "prior, fitted scale": prior.compute_inverse_depth(),
            "+ MLP (scale alone)": prior.compute_inverse_depth(factors),
            "+ spline correction": initial_map.planes[0],
            "+ GRU": predict_translation(network, geometry, grids, i, initial_map)[0],
        }.items():
            rows.setdefault(name, []).append(depth)
    for name, result in {
        "+ stereo verification": refine_point_maps(geometry, read_prior, network),
        "stereo": geometry,
        "stereo + GRU": refine_point_maps(geometry, None, network, refine_stereo=True),
    }.items():
        rows[name] = [view.inverse_depth for view in result.views]
    return {name: compute_chamfer_distances(scene, geometry, maps) for name, maps in rows.items()}


def compute_target_psnr(scene: ProceduralScene, geometry: Geometry) -> float:
    """Return the mean PSNR of the target views with the default settings, cropping 10% of each edge."""
    settings = Settings(device="cpu")
    capture = Capture(Path("scene"), tuple(View(image.name, image.camera, Path()) for image in scene.inputs))
    splats, scores = Reconstruction(capture, settings, geometry=geometry).create_splats(settings), []
    for target in scene.targets:
        y, x = target.camera.height // 10, target.camera.width // 10
        errors = api.render(splats, target.camera, device="cpu") / 255 - target.pixels / 255
        scores.append(-10 * np.log10(np.square(errors[y:-y, x:-x]).mean()))
    return float(np.mean(scores))


def measure_psnr_gains(scene: ProceduralScene, geometry: Geometry, network: PointMapNetwork) -> dict[str, list[float]]:
    baseline = compute_target_psnr(scene, geometry)
    scores = {"no prior": baseline}
    for name, generate_prior in PRIORS.items():
        result = refine_point_maps(geometry, create_prior_source(scene, generate_prior), network)
        is_unchanged = all(torch.equal(a.planes, b.planes) for a, b in zip(result.views, geometry.views, strict=True))
        scores[name] = baseline if is_unchanged else compute_target_psnr(scene, result)
    return {name: [score, score - baseline] for name, score in scores.items()}


def measure_seconds(scene: ProceduralScene, geometry: Geometry, network: PointMapNetwork) -> dict[str, list[float]]:
    rows, priors = {}, {view: create_prior_source(scene, simulate_monocular_disparity)(view) for view in geometry.views}
    for name, read_prior in ("GRU", None), ("prior, GRU and check", priors.__getitem__):
        refine_point_maps(geometry, read_prior, network, refine_stereo=True)
        wall, cpu = time.perf_counter(), time.process_time()
        refine_point_maps(geometry, read_prior, network, refine_stereo=True)
        rows[name] = [elapsed / len(priors) for elapsed in (time.perf_counter() - wall, time.process_time() - cpu)]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=("chamfer", "rooms", "time"))
    parser.add_argument("--scenes", type=int)
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--weights")
    options = parser.parse_args()
    if (network := weights.load_network("points", PointMapNetwork, options.weights, CPU)) is None:
        parser.error("there are no weights to measure")
    measure, scene_count, resolution, kind, image_scale, columns = {
        "chamfer": (measure_distances, 16, 160, None, 1, "to the truth, % | from the truth, %"),
        "rooms": (measure_psnr_gains, 12, 160, "room", 2, "PSNR, dB | gain, dB"),
        "time": (measure_seconds, 3, 512, "room", 1, "seconds per view | CPU seconds"),
    }[options.measure]
    solved_scenes = generate_solved_scenes(options.resolution or resolution, kind, image_scale)
    rows = list(
        islice(filter(None, (measure(*pair, network) for pair in solved_scenes)), options.scenes or scene_count)
    )
    print(f"| {len(rows)} scenes | {columns} |\n|---|---|---|")
    for name in rows[0]:
        print(f"| {name} |", *(f"{value:.2f} |" for value in np.mean([row[name] for row in rows], 0)))


if __name__ == "__main__":
    main()
