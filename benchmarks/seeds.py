"""How much a draft's PSNR depends on the seed with which stereo samples its support points.

python benchmarks/seeds.py SCENES [--only fox temple] [--count 10]
"""

import argparse
from pathlib import Path
from unittest.mock import patch

import numpy as np
from cases import Case, find_cases

from snapsplat import Reconstruction, Settings, tune_process
from snapsplat.stereo import patchmatch


def measure_psnr(case: Case, seed: int) -> float:
    settings = Settings(device="cpu")
    with patch.object(patchmatch, "SAMPLING_SEED", seed):
        reconstruction = Reconstruction(case.read_views(case.inputs), settings)
    return case.score_splats(reconstruction.decode(settings.subpixel, settings.sparsity))["PSNR"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--only", nargs="+", default=[])
    parser.add_argument("--count", type=int, default=10)
    arguments = parser.parse_args()
    tune_process()
    for case in find_cases(arguments.scenes, arguments.only):
        scores = np.array([measure_psnr(case, seed) for seed in range(arguments.count)])
        median = np.median(scores)
        print(
            f"{case.label}: median {median:.2f} dB, worst loss {median - scores.min():.2f} dB, {scores.round(2)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
