"""Cut few-view cases with wide baselines from dense scenes, for scenes.py and views.py.

python benchmarks/wide_cases.py DENSE_SCENES OUTPUT_DIRECTORY

It writes two sets with different target views, `tuning` and `held-out`. Each has two pairs and a case of four views
per scene. Adjacent inputs look 20 to 30 degrees apart, and the target lies between the first two. The sets link to the
scenes' files.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from snapsplat.capture.loader import read_cameras

MIN_ANGLE_DEGREES, MAX_ANGLE_DEGREES = 20, 30
INPUT_COUNTS = {"multi": 4, "first-pair": 2, "second-pair": 2}  # by case name


def cut_case(poses: np.ndarray, first: int, view_count: int) -> dict[str, list[int]] | None:
    """Return the case whose first input is view `first`, or None if the `poses` around it give none."""
    positions, axes = poses[:, :3, 3], poses[:, :3, 2]
    angles = np.degrees(np.arccos((axes @ axes.T).clip(-1, 1)))
    distances = np.linalg.norm(positions[:, None] - positions, axis=2)
    # A camera that only turns gives no parallax, and one across the scene gives no overlap.
    radius = np.median(np.linalg.norm(positions - positions.mean(0), axis=1))
    is_adjacent = (angles >= MIN_ANGLE_DEGREES) & (angles <= MAX_ANGLE_DEGREES) & (distances > 0.2 * radius)
    inputs = [first]
    while len(inputs) < view_count:
        is_candidate = is_adjacent[inputs[:2]].any(0) & (angles[inputs] >= MIN_ANGLE_DEGREES).all(0)
        if not is_candidate.any():
            return None
        inputs.append(int(np.where(is_candidate, distances[inputs[:2]].min(0), np.inf).argmin()))
    pair = inputs[:2]
    offsets = np.linalg.norm(positions - positions[pair].mean(0), axis=1) / distances[*pair]
    offsets += np.linalg.norm(axes - axes[pair].mean(0), axis=1) / np.linalg.norm(axes[pair[0]] - axes[pair[1]])
    offsets[inputs] = np.inf
    return {"inputs": sorted(inputs), "targets": [int(offsets.argmin())]} if offsets.min() < 0.7 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args()
    for scene in sorted(path.parent for path in options.scenes.glob("*/transforms.json")):
        poses = np.array([view.camera.pose for view in read_cameras(scene).views])
        first_views, used_targets = np.random.default_rng(0).permutation(len(poses)).tolist(), []
        for set_name in ("tuning", "held-out"):
            cases = {}
            for name, input_count in INPUT_COUNTS.items():
                candidates = filter(None, (cut_case(poses, first, input_count) for first in first_views))
                cases[name] = next(case for case in candidates if case["targets"] not in used_targets)
                used_targets.append(cases[name]["targets"])
            (directory := options.output_directory / set_name / scene.name).mkdir(parents=True)
            for name in ("images", "transforms.json"):
                (directory / name).symlink_to((scene / name).resolve())
            (directory / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main()
