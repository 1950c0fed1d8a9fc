"""The reports of a batch run: JSON for scripts, and a self-contained HTML contact sheet."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from snapsplat import __version__
from snapsplat.batch.cache import CacheRecord
from snapsplat.batch.results import TaskResult
from snapsplat.batch.tasks import Task
from snapsplat.core.system.atomic_write import write_atomically

FORMAT_VERSION = 1
STATUS_LABELS = {"done": "done", "skipped": "up to date", "failed": "failed", "stopped": "not finished"}


def format_status_counts(results: Iterable[TaskResult]) -> str:
    """Return a summary such as "3 done, 1 failed"."""
    counts = Counter[str](result.status for result in results)
    return ", ".join(f"{counts[status]} {label}" for status, label in STATUS_LABELS.items() if status in counts)


def write_report(
    batch_path: Path, results: Mapping[Task, TaskResult], elapsed_seconds: float, json_path: Path, html_path: Path
) -> None:
    """Write both reports. The HTML report lists failed tasks first, then those with warnings."""
    entries = {task: _create_entry(task, result) for task, result in results.items()}
    document = {
        "version": FORMAT_VERSION,
        "engine": __version__,
        "batch": str(batch_path.absolute()),
        "finished": datetime.now().astimezone().isoformat(timespec="seconds"),
        "seconds": round(elapsed_seconds, 3),
        "counts": {status: sum(result.status == status for result in results.values()) for status in STATUS_LABELS},
        "shots": list(entries.values()),
    }
    with write_atomically(json_path) as temp_path:
        temp_path.write_text(json.dumps(document, indent=1))

    sorted_tasks = sorted(entries, key=lambda task: (not entries[task]["error"], not entries[task]["warnings"]))
    # A generator, so that only one preview is in memory at a time.
    cards = (
        (task.label, entries[task], CacheRecord(task).preview_jpeg if results[task].stats else None)
        for task in sorted_tasks
    )
    template_text = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(template_text, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    with write_atomically(html_path) as temp_path:
        page = template.stream(title=batch_path.name, report=document, status_labels=STATUS_LABELS, cards=cards)
        page.dump(str(temp_path), encoding="utf-8", errors="backslashreplace")


def _create_entry(task: Task, result: TaskResult) -> dict[str, Any]:
    return {
        "name": task.name,
        "frame": task.frame,
        "status": result.status,
        "error": result.error,
        "warnings": result.stats.warnings if result.stats else [],
        "input": str(task.input),
        "outputs": [str(output) for output in task.outputs],
        "settings": asdict(task.shot.settings),
        "filters": asdict(task.shot.filters),
        "max_faces": task.shot.max_faces,
    } | (result.stats.to_json() if result.stats else {})
