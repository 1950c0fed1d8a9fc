"""Expands shots into tasks: one per input that a glob matches, and one per frame of a sequence."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from snapsplat.capture.prior_paths import resolve_frame_prior
from snapsplat.capture.sequences import SequenceFrame, as_video_range, find_sequence_for_outputs
from snapsplat.core.errors import InputError
from snapsplat.core.format_catalog import get_format_suffix
from snapsplat.core.settings import get_prior_directory
from snapsplat.core.system.file_index import VIDEO_SUFFIXES
from snapsplat.core.system.ranges import format_frames, substitute_frame_number
from snapsplat.interface.batch_file import PLACEHOLDER_PATTERN, Shot, resolve_path, suggest_name

_WILDCARD_PATTERN = re.compile(r"[*?[]")


@dataclass(frozen=True, eq=False)
class Task:
    """One reconstruction that is independent of all others. Its paths are absolute, so any worker can run it."""

    shot: Shot
    name: str
    input: Path
    outputs: tuple[Path, ...] = ()
    sequence_frame: SequenceFrame | None = None
    keyframe_prior: str | None = None
    video_frames: range | None = None
    error: str | None = None  # set if planning failed; the task is reported as failed, and the batch continues
    batch_path: Path | None = None

    @property
    def frame(self) -> int | None:
        return self.sequence_frame.number if self.sequence_frame else None

    @property
    def label(self) -> str:
        return self.name if self.frame is None else f"{self.name}, frame {self.frame}"


def plan_tasks(batch_path: Path, shots: Sequence[Shot]) -> list[Task]:
    """Return the tasks of `shots`. Raise InputError if two have the same output, or two inputs have the same name."""
    batch_directory = batch_path.absolute().parent
    input_tasks = [
        replace(task, batch_path=batch_path.absolute())
        for shot in shots
        for task in _expand_inputs(shot.resolve_weights_path(batch_directory), batch_directory)
    ]
    tasks = [task for input_task in input_tasks for task in _expand_frames(input_task, batch_directory)]

    task_by_output: dict[str, Task] = {}
    for task in tasks:
        for output in task.outputs:
            # Windows, macOS and most network file systems ignore case.
            key = _normalize_unicode(os.path.realpath(output)).casefold()
            if key in task_by_output:
                raise InputError(
                    f"{batch_path}: {task_by_output[key].label} and {task.label} would both write {output}; "
                    "give each its own output, or put {name} in it"
                )
            task_by_output[key] = task
    names: set[str] = set()
    for task in input_tasks:
        if task.name in names:
            raise InputError(f"{batch_path}: two shots are named {task.name!r}; give each a unique name")
        names.add(task.name)
    return tasks


def select_tasks(batch_path: Path, tasks: list[Task], names: Sequence[str], frames: Sequence[int] | None) -> list[Task]:
    """Return the tasks that match `--shot` (`names`; empty selects all) and `--frames` (`frames`)."""
    names_by_task = {task: [_normalize_unicode(name) for name in (task.shot.name, task.name) if name] for task in tasks}
    known_names = dict.fromkeys(name for task_names in names_by_task.values() for name in task_names)
    names = [_normalize_unicode(name) for name in names]
    for name in names:
        if name not in known_names:
            raise InputError(f"{batch_path}: no shot is named {name!r}; {suggest_name(name, known_names)}")
    tasks = [task for task in tasks if not names or any(name in names for name in names_by_task[task])]
    if frames is None:
        return tasks
    available_frames = sorted({task.frame for task in tasks if task.frame is not None})
    if not available_frames:
        if invalid_tasks := [task for task in tasks if task.error]:
            return invalid_tasks
        raise InputError(f"{batch_path}: --frames needs a sequence, and none of the selected shots is one")
    # Static scenes count as the first frame, so that frame chunks together contain each task exactly once.
    selected_tasks = [task for task in tasks if (available_frames[0] if task.frame is None else task.frame) in frames]
    if not selected_tasks:
        raise InputError(
            f"{batch_path}: there are no frames {format_frames(frames)}; "
            f"the selected shots have {format_frames(available_frames)}"
        )
    return selected_tasks


def _normalize_unicode(text: str) -> str:
    """Return the NFC form: macOS stores file names decomposed, while keyboards produce composed characters."""
    return unicodedata.normalize("NFC", text)


def _expand_inputs(shot: Shot, batch_directory: Path) -> Iterator[Task]:
    """Yield a task without outputs for each path that `shot.input` matches."""
    pattern = os.path.expanduser(shot.input)  # noqa: PTH111 (Path drops the trailing / that matches only directories)
    literal_path = batch_directory / pattern
    if os.path.lexists(literal_path) or not _WILDCARD_PATTERN.search(pattern):
        yield Task(shot, shot.name or _get_input_stem(literal_path), literal_path)
        return
    # Path.glob also matches hidden files, such as .DS_Store.
    glob_results = glob.glob(pattern, root_dir=batch_directory, recursive=True)  # noqa: PTH207
    matches = sorted({Path(match) for match in glob_results if not get_format_suffix(match)})
    if not matches:
        yield Task(shot, shot.name or shot.input, literal_path, error=f"{literal_path}: nothing matches this pattern")
    pattern_parts = Path(pattern).parts
    wildcard_indices = [index for index, part in enumerate(pattern_parts) if _WILDCARD_PATTERN.search(part)]
    for match in matches:
        # The name consists of the components that wildcards matched: captures/*/transforms.json gives the directory's.
        input_path = batch_directory / match
        end_index = len(match.parts) - (len(pattern_parts) - 1 - wildcard_indices[-1])
        matched_parts = [*match.parts[:-1], _get_input_stem(input_path)][wildcard_indices[0] : end_index]
        name = "_".join(filter(None, [shot.name, *matched_parts])) or _get_input_stem(input_path)
        yield Task(shot, name, input_path)


def _get_input_stem(path: Path) -> str:
    """Return a directory's whole name, or a file's name without its suffix."""
    return Path(os.path.normpath(path)).name if os.path.isdir(path) else path.stem  # noqa: PTH112 (Path.is_dir raises)


def _expand_frames(task: Task, batch_directory: Path) -> list[Task]:
    """Resolve the output and prior paths of `task`. A sequence yields one task per frame."""
    if task.error:
        return [task]
    shot = task.shot
    placeholder_values = {"name": task.name, "input": _get_input_stem(task.input)}

    def resolve_pattern(pattern: str) -> Path:
        return resolve_path(
            batch_directory, PLACEHOLDER_PATTERN.sub(lambda match: placeholder_values[match[1]], pattern)
        )

    def resolve_prior(frame_number: int | None) -> str | None:
        prior = shot.settings.prior if frame_number is None else resolve_frame_prior(shot.settings.prior, frame_number)
        return prior if get_prior_directory(prior) is None else str(resolve_pattern(str(prior)))

    def resolve_shot(frame_number: int | None) -> Shot:
        return replace(shot, settings=replace(shot.settings, prior=resolve_prior(frame_number)))

    try:
        if (sequence := find_sequence_for_outputs(task.input, shot.outputs)) is None:
            has_frame_range = shot.has_explicit_frames or task.input.suffix.lower() in VIDEO_SUFFIXES
            video_frames = as_video_range(shot.frames if has_frame_range else None)
            outputs = tuple(map(resolve_pattern, shot.outputs))
            return [replace(task, shot=resolve_shot(None), outputs=outputs, video_frames=video_frames)]
        frame_numbers = sequence.select_frames(shot.frames)
        if shot.frames and len(frame_numbers) < len(shot.frames):
            raise InputError(
                f"{task.input}: of frames {format_frames(shot.frames)} it has only {format_frames(frame_numbers)}"
            )
        return [
            replace(
                task,
                shot=resolve_shot(frame.number),
                input=frame.source,
                sequence_frame=frame,
                keyframe_prior=resolve_prior((frame.keyframe or frame).number),
                outputs=tuple(resolve_pattern(substitute_frame_number(name, frame.number)) for name in shot.outputs),
            )
            for frame in (sequence[number] for number in frame_numbers)
        ]
    except (InputError, OSError) as error:
        return [replace(task, error=str(error))]
