"""`snapsplat batch`: print one line per task and a summary, write the reports, and return the exit status."""

import hashlib
import re
import sys
import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from snapsplat.batch.execution import validate_task
from snapsplat.batch.report import format_status_counts, write_report
from snapsplat.batch.results import TaskResult
from snapsplat.batch.runner import run_tasks
from snapsplat.batch.tasks import Task, plan_tasks, select_tasks
from snapsplat.cli.progress_bar import open_progress_display
from snapsplat.core.errors import InputError
from snapsplat.core.progress import NULL_PROGRESS
from snapsplat.core.system.output_validation import (
    check_outputs_differ_from_inputs,
    check_writable,
    format_output_summary,
)
from snapsplat.core.system.ranges import format_frames
from snapsplat.interface.batch_file import read_shots
from snapsplat.interface.console import (
    EXIT_FAILURE,
    EXIT_INVALID_INPUT,
    combine_exit_statuses,
    get_reconstruction_exit_status,
    print_error,
    print_message,
)

MAX_REPORT_NAME_LENGTH = 80


def validate_batch(options: Namespace) -> int:
    """Implement `--check`: validate each task without computing it."""
    tasks = _load_tasks(options)
    invalid_count = 0
    for task in tasks:
        try:
            validate_task(task)
            print_message(f"{task.label}: ok, writes {', '.join(map(str, task.outputs))}")
        except InputError as error:
            print_error(f"{task.label}: {error}")
            invalid_count += 1
    print_message(f"{len(tasks) - invalid_count} of {len(tasks)} ready")
    return EXIT_INVALID_INPUT if invalid_count else 0


def execute_batch(options: Namespace) -> int:
    """Run the selected tasks. The reports are also written if the run is interrupted."""
    start_time = time.perf_counter()
    tasks = _load_tasks(options)
    json_path, html_path = _get_report_paths(options)
    results = {task: TaskResult("stopped") for task in tasks}
    try:
        with open_progress_display() as progress:
            bar = progress if sys.stderr.isatty() else NULL_PROGRESS  # in a log, the task lines show the progress
            bar.step("Shots", 0, len(tasks))
            completed = run_tasks(tasks, options.scheduler, options.workers, options.retries, options.force, progress)
            with closing(completed):
                for count, (task, result) in enumerate(completed, 1):
                    results[task] = result
                    percent = 100 * count // len(tasks)
                    print_message(f"[{count}/{len(tasks)}] {percent}% {task.label}: {_format_result(result)}")
                    bar.step("Shots", count, len(tasks))
    finally:
        elapsed_seconds = time.perf_counter() - start_time
        for task, result in results.items():
            if result.error:
                print_error(f"{task.label}: {result.error}")
        print_message(f"{format_status_counts(results.values())} in {elapsed_seconds:.1f} s")
        write_report(options.file, results, elapsed_seconds, json_path, html_path)
        print_message(f"Contact sheet: {html_path}")
    return combine_exit_statuses(map(_get_exit_status, results.values()))


def _get_exit_status(result: TaskResult) -> int:
    if result.stats:
        return get_reconstruction_exit_status(result.stats.input_psnr)
    if result.status != "failed":
        return 0
    return EXIT_INVALID_INPUT if result.is_invalid_input else EXIT_FAILURE


def _load_tasks(options: Namespace) -> list[Task]:
    tasks = plan_tasks(options.file, read_shots(options.file))
    return select_tasks(options.file, tasks, options.shot, options.frames)


def _get_report_paths(options: Namespace) -> tuple[Path, Path]:
    """Return the JSON and HTML paths. Each `--shot` or `--frames` subset has its own, as farms run them in parallel."""
    batch_path: Path = options.file
    subset_label = " ".join([*options.shot, *([format_frames(options.frames)] if options.frames else [])])
    if options.report:
        report_path = options.report
    elif subset_label:
        stem = re.sub(r"[^\w-]", "_", subset_label)[:MAX_REPORT_NAME_LENGTH]
        subset_hash = hashlib.sha256(ascii((options.shot, subset_label)).encode()).hexdigest()[:6]
        report_path = batch_path.parent / f"{batch_path.stem}.reports" / f"{stem}.{subset_hash}.json"
    else:
        report_path = batch_path.with_suffix(".report.json")
    if report_path.suffix.lower() not in (".json", ".html"):
        raise InputError(f"{report_path}: --report must be a JSON file, such as report.json")
    paths = report_path.with_suffix(".json"), report_path.with_suffix(".html")
    check_outputs_differ_from_inputs(paths, [batch_path])
    for path in paths:
        check_writable(path)
    return paths


def _format_result(result: TaskResult) -> str:
    if (stats := result.stats) is None:
        return f"FAILED: {result.error}"
    if result.error:
        summary = f"FAILED, with its outputs kept: {result.error}"
    elif result.status == "skipped":
        summary = "up to date"
    else:
        summary = format_output_summary(stats.splat_count, sum(stats.output_sizes), stats.seconds)
    return "; ".join([summary, *(f"warning: {warning}" for warning in stats.warnings)])
