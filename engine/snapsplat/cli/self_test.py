"""The last step of Install Engine: `python -m snapsplat.cli.self_test DIRECTORY`.

It verifies the installation with small reconstructions, which also compile the kernels before the user's first job.
On success, the first line of DIRECTORY/device.txt names the compute device, and each further line a failed GPU backend.
"""

import sys
from dataclasses import replace
from pathlib import Path

from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.settings import Settings
from snapsplat.demo import SAMPLE
from snapsplat.demo.runner import run_demo
from snapsplat.diagnostics.checks import GPU_BACKEND_CHECKS, run_checks

SELF_TEST_SETTINGS = Settings(resolution=128, refine=2)


def compile_kernels(output_directory: Path) -> None:
    """Run every stage on the CPU, which is also the fallback of the GPU, and then on the GPU if there is one."""
    import torch

    from snapsplat.capture.loader import read_capture
    from snapsplat.pipeline.reconstruction import Reconstruction

    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        print(f"Compiling the kernels for the device {device}", flush=True)
        settings = replace(SELF_TEST_SETTINGS, device=device)
        run_demo(output_directory, settings)
        Reconstruction(read_capture(SAMPLE), settings).start_optimization(settings).run(NULL_PROGRESS)


def main(output_directory: Path) -> None:
    checks = {check.name: check for check in run_checks()}
    descriptions = {name: f"{name}: {check.detail}. {check.remedy}".strip() for name, check in checks.items()}
    print(*descriptions.values(), sep="\n", flush=True)
    failed_names = [name for name, check in checks.items() if not check.ok]
    for name in failed_names:
        if name not in GPU_BACKEND_CHECKS:  # a failed backend has a fallback
            sys.exit(f"error: {descriptions[name]}")
    compile_kernels(output_directory)
    lines = [checks["Device"].detail, *(descriptions[name] for name in failed_names)]
    (output_directory / "device.txt").write_text("\n".join(lines), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
