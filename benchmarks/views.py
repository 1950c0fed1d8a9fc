"""Quality and wall time of `snapsplat views` on the cases' targets, a fresh process per case.

python benchmarks/views.py SCENES [--only WORD ...] [--sequence] [--keep DIR] [-- options for views]

With --sequence, the scenes are the frames of one sequence, which one process renders.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from cases import Case, find_cases
from scenes import measure_process

from snapsplat import write_transforms


def measure_rendering(cases: list[Case], output: Path, options: list[str]) -> list[float]:
    """Render the target views of `cases` into `output`. Return the mean PSNR, the mean SSIM and the wall time."""
    with tempfile.TemporaryDirectory() as temp_directory:
        sequence, cameras_path = Path(temp_directory, "sequence"), Path(temp_directory, "path.json")
        for case in cases:
            write_transforms(case.read_views(case.inputs), sequence / case.scene.name / "transforms.json")
        write_transforms(cases[0].read_views(cases[0].targets), cameras_path)
        source = sequence if len(cases) > 1 else sequence / cases[0].scene.name
        seconds, _, _ = measure_process(
            "-m", "snapsplat", "views", source, "--cameras", cameras_path, "-o", output, *options
        )
    images = (cv2.imread(str(file), cv2.IMREAD_COLOR_RGB) / 255 for file in sorted(output.glob("*.png")))
    return [*np.mean([case.score_images(images) for case in cases], 0), seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--only", nargs="+", default=[], help="cases whose scene or name contains one of these words")
    parser.add_argument("--sequence", action="store_true")
    parser.add_argument("--keep", type=Path, help="a directory for the rendered images")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, options, rows = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :], []
    cases, row_format = find_cases(arguments.scenes, arguments.only), "| {} | {:.2f} | {:.3f} | {:.1f} |"

    print("| case | PSNR | SSIM | seconds |\n|---|---|---|---|")
    for group in [cases] if arguments.sequence else [[case] for case in cases]:
        label = arguments.scenes.name if arguments.sequence else group[0].label
        with tempfile.TemporaryDirectory() as directory:
            rows.append(
                measure_rendering(group, (arguments.keep or Path(directory)) / label.replace(" ", "-"), options)
            )
        print(row_format.format(label, *rows[-1]), flush=True)
    print(row_format.format("mean", *np.mean(rows, 0)))


if __name__ == "__main__":
    main()
