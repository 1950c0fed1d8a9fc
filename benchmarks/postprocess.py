"""Time the operations on a finished cloud, and measure what Remove Floaters and SOG cost on its capture's target views.

python benchmarks/postprocess.py SPLATS [--splats 1000000] [--scene DIR]
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from cases import find_cases

from snapsplat import Splats, read_splats, write_splats
from snapsplat.core.postprocess_options import DEFAULT_ENVIRONMENT_WIDTH, DEFAULT_FACE_COUNT, Filters
from snapsplat.core.splat_statistics import compute_median_sphere
from snapsplat.core.thinning import reduce_splats
from snapsplat.core.transform import quaternions_to_matrices, select_splats
from snapsplat.postprocess.environment import render_environment
from snapsplat.postprocess.filters import filter_splats
from snapsplat.postprocess.proxy_mesh import build_proxy_mesh


def resample_splats(splats: Splats, count: int) -> Splats:
    """Return `count` splats that are drawn from the Gaussians of `splats`, and have the same total area."""
    rng = np.random.default_rng(0)
    sample = select_splats(splats, rng.integers(len(splats), size=count))
    offsets = np.matvec(quaternions_to_matrices(sample.rotations), sample.scales * rng.normal(size=(count, 3)))
    scales = sample.scales * (len(splats) / count) ** 0.5
    return replace(sample, means=(sample.means + offsets).astype(np.float32), scales=scales)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path, metavar="SPLATS")
    parser.add_argument("--splats", type=int, default=1_000_000, help="the count to resample to for the timings")
    parser.add_argument("--scene", type=Path, help="the capture's directory, with a cases.json")
    options = parser.parse_args()
    splats = read_splats(options.input)
    for case in find_cases(options.scene.parent, [options.scene.name]) if options.scene else ():
        with tempfile.TemporaryDirectory() as directory:
            write_splats(splats, sog_path := Path(directory, "splats.sog"))
            print(f"SOG: {options.input.stat().st_size / sog_path.stat().st_size:.1f} times smaller")
            clouds = {"input": splats, "SOG": read_splats(sog_path)}
        clouds["without floaters"] = filter_splats(splats, Filters(remove_floaters=True))
        for name, cloud in clouds.items():
            print(f"{case.label}, {name}: {len(cloud):,} splats, {case.score_splats(cloud)['whole']:.3f} dB")

    splats = resample_splats(splats, options.splats)
    center, radius = compute_median_sphere(splats.means)
    position = splats.origin + center + radius * splats.up / 2
    render_environment(reduce_splats(splats, 1000, None), position, 16, "cpu")  # loads the kernels
    for name, operation in {
        "floaters": lambda: filter_splats(splats, Filters(remove_floaters=True)),
        "subject": lambda: filter_splats(splats, Filters(isolate_subject=True)),
        "crop": lambda: filter_splats(splats, Filters(crop=True)),
        "budget": lambda: reduce_splats(splats, len(splats) // 2, None),
        "mesh": lambda: build_proxy_mesh(splats, DEFAULT_FACE_COUNT),
        "environment": lambda: render_environment(splats, position, DEFAULT_ENVIRONMENT_WIDTH, "cpu"),
    }.items():
        start_seconds = time.process_time()
        operation()
        print(f"{name}: {time.process_time() - start_seconds:.1f} CPU s", flush=True)


if __name__ == "__main__":
    main()
