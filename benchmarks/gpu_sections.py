"""The sections of gpu.py, which runs each as `python gpu_sections.py SECTION DIRECTORY OPTIONS_JSON`."""

import tuned  # noqa: F401

# isort: split
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
import stages
import torch
from cases import Case, find_cases
from gpu_simulation import simulate_gpu
from interface_inputs import ensure_input, write_image_capture

import snapsplat
from snapsplat import Capture, Reconstruction, Settings, Splats
from snapsplat.ops.backend import describe_exception
from snapsplat.ops.probe_cache import describe_environment
from snapsplat.pipeline.backends import STAGE_BACKENDS, get_device_name
from snapsplat.rasterizer.dispatch import prefer_rasterizer
from snapsplat.rasterizer.gsplat_impl import GSPLAT

ROOT = Path(__file__).resolve().parents[1]
MAX_PSNR_LOSS_DB = 0.1  # of the mean over the cases, against the CPU
MAX_CASE_PSNR_LOSS_DB = 0.5  # of one case: rounding differences change single stereo decisions
THREADS_PER_CPU_WORKER = 2
MIN_INTERPRETED_PSNR_DB = 40  # between renders of the two results: an RMS error of 2.5 gray levels
INTERPRETED_IMAGE_SIZE = 128, 64  # smaller images have too few features
INTERPRETED_SETTINGS = Settings(device="cpu", resolution=64, subpixel=1, max_splats=500, refine=2)
QUICK_SETTINGS = {"resolution": 64, "refine": 2}


@dataclass(frozen=True)
class Section:
    """A section's name and work directory, and the options of gpu.py."""

    name: str
    directory: Path
    options: dict[str, Any]

    @property
    def device(self) -> torch.device:
        return torch.device(self.options["device"])

    @property
    def settings(self) -> dict[str, Any]:
        return {"device": self.options["device"]} | (QUICK_SETTINGS if self.options["quick"] else {})

    def add_row(self, label: str, value: str, is_ok: bool | None = None) -> None:
        row = [label, value, {True: "ok", False: "FAILED", None: ""}[is_ok]]
        print(f"{self.name}:", *row, sep="  ")
        with (self.directory / f"{self.name}.jsonl").open("a") as file:
            print(json.dumps(row), file=file)

    @contextmanager
    def record_failure(self, label: str) -> Iterator[None]:
        """Convert an exception to a failed row."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.add_row(label, describe_exception(error), False)

    def read_inputs(self) -> dict[str, Capture]:
        """Return the captures of stages.py by name."""
        names = ["small"] if self.options["quick"] else ["small", "medium"]
        return {name: snapsplat.read_capture(ensure_input(self.directory, name)) for name in names}

    def generate_case(self, view_count: int, degrees: float, targets: range) -> Case:
        scene = self.directory / f"generated-{view_count}"
        scene.mkdir()
        write_image_capture(scene, "table", view_count, degrees, (96, 64) if self.options["quick"] else (768, 512))
        return Case(scene, self.name, [index for index in range(view_count) if index not in targets], list(targets))


def build_gsplat(section: Section) -> None:
    if not find_spec("gsplat"):
        return section.add_row("probe", "not installed")
    start_time = time.perf_counter()
    GSPLAT.discard_probe_result(section.device)
    failure = GSPLAT.get_failure(section.device)
    section.add_row("build and probe", failure or f"{time.perf_counter() - start_time:.0f} s", not failure)


def check_kernels(section: Section) -> None:
    environment = describe_environment()
    versions = ", ".join(f"{name} {environment[name]}" for name in ("driver", "torch", "triton") if environment[name])
    section.add_row(get_device_name(section.device), f"Python {platform.python_version()}, {versions}")
    for stage, backends in STAGE_BACKENDS.items():
        for backend in backends:
            if backend is GSPLAT or section.device.type == "cpu":
                continue
            with section.record_failure(label := f"{stage}: {backend.name}, or {backend.consequence}"):
                start_time = time.perf_counter()
                backend.discard_probe_result(section.device)
                failure = backend.get_failure(section.device)
                section.add_row(label, failure or f"{time.perf_counter() - start_time:.1f} s", not failure)


def run_tests(section: Section) -> None:
    """Run the tests that name CUDA or gsplat. Other test files may import libraries that are absent."""
    paths = [
        path for path in sorted(ROOT.glob("tests/engine/**/test_*.py")) if "cuda.is_available()" in path.read_text()
    ]
    report_path = section.directory / "tests.xml"
    options = "-q", "--tb=short", "--continue-on-collection-errors", f"--junitxml={report_path}"
    subprocess.run([sys.executable, "-m", "pytest", *options, "-k", "cuda or gsplat", *paths], cwd=ROOT)
    passed_count = skipped_count = 0
    for test in ElementTree.parse(report_path).iter("testcase"):
        if errors := test.findall("failure") + test.findall("error"):
            section.add_row(test.attrib["name"], errors[0].attrib["message"].partition("\n")[0][:200], False)
        elif test.find("skipped") is None:
            passed_count += 1
        else:
            skipped_count += 1
    section.add_row("passed, skipped", f"{passed_count}, {skipped_count}")


def score_case(case: Case, settings: dict[str, Any]) -> float:
    splats = snapsplat.reconstruct(case.read_views(case.inputs), **settings)
    return case.score_splats(splats)["PSNR"]


def compare_scenes(section: Section) -> None:
    """Score each case on the device while other processes score it on the CPU."""
    scenes = section.options["scenes"]
    cases = find_cases(Path(scenes), []) if scenes else [section.generate_case(3, 12, range(1, 2))]
    worker_count, scores, cpu_scores = max(1, torch.get_num_threads() // (2 * THREADS_PER_CPU_WORKER)), {}, {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(worker_count, context, torch.set_num_threads, (THREADS_PER_CPU_WORKER,)) as pool:
        futures = {case.label: pool.submit(score_case, case, section.settings | {"device": "cpu"}) for case in cases}
        torch.set_num_threads(2 * THREADS_PER_CPU_WORKER)
        for case in cases:
            with section.record_failure(case.label):
                scores[case.label] = score_case(case, section.settings)
                print(f"{case.label}: {scores[case.label]:.2f} dB")
        for label, score in scores.items():
            cpu_scores[label] = cpu_score = futures[label].result()
            is_ok = bool(score >= cpu_score - MAX_CASE_PSNR_LOSS_DB)
            section.add_row(label, f"{score:.2f} dB; CPU {cpu_score:.2f}", is_ok)
    mean, cpu_mean = np.mean(list(scores.values())), np.mean(list(cpu_scores.values()))
    is_ok = bool(mean >= cpu_mean - MAX_PSNR_LOSS_DB)
    section.add_row(f"mean of {len(scores)}", f"{mean:.2f} dB; CPU {cpu_mean:.2f}", is_ok)


def add_stage_rows(section: Section, measure: Callable[[Capture, Settings], dict[str, float]], digits: int) -> None:
    for name, capture in section.read_inputs().items():
        with section.record_failure(name):
            for label, value in measure(capture, Settings(**section.settings)).items():
                section.add_row(f"{name}: {label}", f"{value:,.{digits}f}")


def time_stages(section: Section) -> None:
    section.add_row("unit", "ms, unless stated")
    add_stage_rows(section, stages.time_stages, digits=1)


def count_operations(section: Section) -> None:
    add_stage_rows(section, stages.count_stages, digits=0)


def time_rasterizers(section: Section) -> None:
    for name, capture in section.read_inputs().items():
        settings = Settings(**section.settings)
        draft = Reconstruction(capture, settings).decode(settings.subpixel, settings.sparsity)
        for backend in STAGE_BACKENDS["rasterizer"] if section.device.type == "cuda" else [None]:
            label = f"{name}, {len(draft):,} splats: {backend.name if backend else 'numba'}"
            with section.record_failure(label):
                if backend and (failure := backend.get_failure(section.device)):
                    section.add_row(label, failure)
                    continue
                with prefer_rasterizer(backend.name.lower() if backend else "auto"):
                    camera = capture.views[0].camera
                    times = stages.measure_rasterization(draft, camera, section.device, stages.get_milliseconds)
                section.add_row(label, "forward {:.2f} ms; with backward {:.2f}".format(*times.values()))


def reconstruct_dense_case(section: Section, case: Case, label: str) -> None:
    timer = stages.StageTimer(stages.get_milliseconds)
    splats = snapsplat.reconstruct(case.read_views(case.inputs), progress=timer, **section.settings)
    timer.step("")
    times = ", ".join(f"{stage} {milliseconds / 1000:.1f}" for stage, milliseconds in timer.elapsed.items())
    section.add_row(f"{label}: time, s", f"{timer.elapsed.total() / 1000:.1f} ({times})")
    section.add_row(f"{label}: splats", f"{len(splats):,} by {splats.backends}")
    if section.device.type == "cuda":
        section.add_row(f"{label}: peak GPU memory, MB", f"{torch.cuda.max_memory_allocated() / 1e6:,.0f}")
        torch.cuda.reset_peak_memory_stats()
    section.add_row(f"{label}: PSNR, dB", f"{case.score_splats(splats)['whole']:.2f}")


def measure_dense_scenes(section: Section) -> None:
    """Reconstruct each scene twice on a GPU, because the first run includes the compilation of kernels."""
    cases = []
    for scene in map(Path, section.options["dense"] or ()):
        view_indices = json.loads((scene / "cases.json").read_text())["dense"]
        cases.append(Case(scene, "dense", view_indices["inputs"], view_indices["targets"]))
    view_count = 16 if section.options["quick"] else 64
    for case in cases or [section.generate_case(view_count, 3 * view_count, range(4, view_count, 8))]:
        with section.record_failure(case.scene.name):
            for run in ("first run", "second run") if section.device.type == "cuda" else ("first run",):
                reconstruct_dense_case(section, case, f"{case.scene.name}, {run}")


def compare_interpreted(section: Section) -> None:
    """Run each kind of job on the CPU twice: with numba's kernels, and with Triton's in its interpreter."""
    (scene := section.directory / "tiny").mkdir()
    write_image_capture(scene, "table", 3, 12, INTERPRETED_IMAGE_SIZE)
    case, settings = Case(scene, "interpreted", [0, 2], [1]), INTERPRETED_SETTINGS
    capture, camera = case.read_views(case.inputs), case.read_views(case.targets).views[0].camera
    reconstruction = Reconstruction(capture, settings)
    jobs: dict[str, Callable[[], Splats]] = {
        "dense optimization": lambda: reconstruction.start_optimization(settings).run(snapsplat.Progress()),
        "few-view refinement": lambda: reconstruction.create_splats(settings),
        "whole reconstruction": lambda: Reconstruction(capture, settings).create_splats(settings),
    }
    for name, run_job in jobs.items():  # the first two start from numba's stereo result
        with section.record_failure(name):
            expected, start_time = run_job(), time.process_time()
            # Caches numba's draft. A dense optimization samples it by index, so one more splat changes the sample.
            reconstruction.decode(settings.subpixel, settings.sparsity)
            with simulate_gpu():
                actual = run_job()
            label = f"{name}, {len(actual):,} splats, {time.process_time() - start_time:.0f} CPU s"
            if name == "whole reconstruction":
                # Rounding alone changes a fifth of the depths at this size, so the held-out scores are compared.
                score, cpu_score = (case.score_splats(splats)["PSNR"] for splats in (actual, expected))
                is_ok = bool(score >= cpu_score - MAX_CASE_PSNR_LOSS_DB)
                section.add_row(label, f"{score:.2f} dB; numba {cpu_score:.2f}", is_ok)
            else:
                psnr = cv2.PSNR(*(snapsplat.render(splats, camera, device="cpu") for splats in (actual, expected)))
                section.add_row(label, f"{psnr:.1f} dB", psnr >= MIN_INTERPRETED_PSNR_DB)


SECTION_FUNCTIONS = {
    "gsplat": build_gsplat,
    "kernels": check_kernels,
    "scenes": compare_scenes,
    "count": count_operations,
    "tests": run_tests,
    "stages": time_stages,
    "dense": measure_dense_scenes,
    "rasterizers": time_rasterizers,
    "interpreted": compare_interpreted,
}


def main() -> None:
    section = Section(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
    if section.name == "gsplat" and hasattr(os, "nice"):
        os.nice(10)
    with section.record_failure("section"):
        SECTION_FUNCTIONS[section.name](section)


if __name__ == "__main__":
    main()
