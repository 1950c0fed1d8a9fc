"""Run tasks in the engine process: asynchronously in a window, and synchronously in background mode."""

import atexit
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bpy

from snapsplat.core.errors import Cancelled, InputError
from snapsplat.core.progress import NULL_PROGRESS, Progress

from ..common import preferences, scheduler, status
from . import operations

if TYPE_CHECKING:
    from snapsplat.core.splats import Splats
    from snapsplat.interface.protocol import ProgressUpdate, Response, TaskRequest

    from .engine_process import EngineProcess

POLL_INTERVAL_SECONDS = 0.01
WARM_UP_TAG = "warm_up"
PARAMETER_LABELS = {"max_splats": "Budget"}  # settings that have another name in the panel

is_blocking = bpy.app.background
is_finishing_steps = False
progress_listener: Progress = NULL_PROGRESS  # receives the progress of every job


class EngineError(Exception):
    """The engine is not installed, has exited or has failed. The message is one line for the user."""


@dataclass(eq=False)
class Job:
    """A pending request, its callbacks and its progress."""

    title: str  # empty for an internal job, which the user neither sees nor cancels
    on_success: Callable[[Any], None]
    on_failure: Callable[[Exception], None]
    tag: Any = None  # identifies the job to the code that started it
    on_stage: Callable[[], None] | None = None  # called when a stage begins
    on_preview: "Callable[[Splats], None] | None" = None  # set for a job that can be stopped with a partial result
    stage: str = ""
    stage_start_time: float = 0.0  # on the clock `time.monotonic`
    fraction: float = 0.0
    remaining_seconds: float | None = None
    psnr: float | None = None  # dB
    is_stopping: bool = False


active_jobs: dict[int, Job] = {}  # by request id
idle_auxiliary_engines: "list[EngineProcess]" = []  # see auxiliary_engine.py
_request_ids = itertools.count(1)
_engine: "EngineProcess | None" = None
_device_names: dict[str, str] = {}  # by Device preference, the device that the running engine selected


def require_engine_python() -> Path:
    if (python := preferences.get_engine_python()) is None:
        raise EngineError("The engine is not installed: press Install Engine in the SnapSplat tab")
    return python


def start_engine_process(python: Path) -> "EngineProcess":
    from .engine_process import EngineProcess

    try:
        return EngineProcess(python)
    except OSError as error:
        raise EngineError(f"{python}: the engine cannot be started ({error.strerror})") from error


def ensure_engine() -> "EngineProcess":
    """Return the engine process. Start it if there is none, or if it is idle and has exited or is out of date."""
    global _engine
    python = preferences.get_engine_python()
    if _engine and not active_jobs and (_engine.python != python or _engine.process.poll() is not None):
        stop_engine()
    if _engine is None:
        _engine = start_engine_process(require_engine_python())
    return _engine


def start_job[Result](
    request: "TaskRequest[Result]",
    *,
    title: str,
    on_success: Callable[[Result], None],
    on_failure: Callable[[Exception], None] | None = None,
    slot: str | None = None,
    tag: Any = None,
    on_stage: Callable[[], None] | None = None,
    on_preview: "Callable[[Splats], None] | None" = None,
    show_popup: bool = True,
) -> None:
    """Send `request` and call `on_success` with its result, or `on_failure` if it fails or the user cancels it.

    The request replaces a queued one with the same `slot`. The error of a job with a `title` is raised in blocking
    mode, and otherwise shown in the panel, with a popup if `show_popup` is set.
    """

    def handle_failure(error: Exception) -> None:
        if on_failure:
            on_failure(error)
        if not title or isinstance(error, Cancelled):
            return
        if isinstance(error, InputError) and error.parameter in PARAMETER_LABELS:
            error = InputError(f"{PARAMETER_LABELS[error.parameter]}: {error}", parameter=error.parameter)
        if is_blocking:
            raise error
        (status.show_popup if show_popup else status.add_message)(str(error), "ERROR")

    job = Job(title, on_success, handle_failure, tag, on_stage, on_preview, stage=title)
    request_id = _submit_request(request, job, slot)
    if is_blocking:
        _wait_for_job(request_id)
    else:
        _start_polling()


def start_steps(steps: scheduler.Steps[Any], *, tag: Any = None, on_finished: Callable[[], None] | None = None) -> None:
    """Run `steps` and then `on_finished`: at once in blocking mode, and otherwise in time slices."""
    scheduler.tasks.append(scheduler.Task(steps, tag, on_finished))
    if is_blocking:
        scheduler.finish_tasks()
    else:
        _start_polling()


def start_operation(title: str, steps: scheduler.Steps[None]) -> None:
    """Run `steps`: at once in blocking mode, and otherwise in time slices, as an operation that the user can cancel."""
    if is_blocking:
        scheduler.run_to_completion(steps)
    else:
        operations.pending_operations.append(operations.Operation(title, steps))
        _start_polling()


def finish_steps() -> None:
    """Run the pending steps now, because the data-blocks that they reference are about to change."""
    global is_finishing_steps
    is_finishing_steps = True
    call_until_no_error(scheduler.finish_tasks)
    is_finishing_steps = False


def call_until_no_error(drain_queue: Callable[[], None]) -> None:
    """Call `drain_queue` again after each error, which is reported and has removed its item from the queue."""
    while not _call_and_report_errors(drain_queue):
        pass


def has_pending_work() -> bool:
    return bool(active_jobs or scheduler.tasks or operations.pending_operations)


def run_task[Result](request: "TaskRequest[Result]") -> Result:
    """Send `request`, wait, and return its result or raise its error."""
    results: list[Result] = []
    errors: list[Exception] = []
    _wait_for_job(_submit_request(request, Job("", results.append, errors.append), None))
    if errors:
        raise errors[0]
    return results[0]


def warm_up_engine() -> None:
    """Make the engine import torch in the background, before the first reconstruction is requested."""
    from snapsplat.interface.protocol import WarmUpRequest

    device = preferences.get_device()
    if not (is_blocking or device in _device_names or is_job_running(WARM_UP_TAG)):
        start_job(
            WarmUpRequest(device=device),
            title="",
            on_success=lambda result: _device_names.update({device: result.device_name}),
            tag=WARM_UP_TAG,
        )


def is_job_running(tag: Any) -> bool:
    return any(job.tag == tag for job in active_jobs.values())


def get_visible_jobs() -> list[Job]:
    """Return the engine's jobs that have a title, and then a job without callbacks for each pending operation."""
    return [job for job in active_jobs.values() if job.title] + [
        Job(operation.title, lambda _: None, lambda _: None, stage=operation.title)
        for operation in operations.pending_operations
    ]


def cancel_jobs(predicate: Callable[[Job], object]) -> None:
    """Remove the matching jobs without calling their callbacks. The engine stops them at its next progress step."""
    from snapsplat.interface.protocol import Cancel

    for request_id in [request_id for request_id, job in active_jobs.items() if predicate(job)]:
        del active_jobs[request_id]
        assert _engine
        _engine.send_message(Cancel(id=request_id))
    status.redraw_panels()


def stop_visible_jobs() -> None:
    """Ask optimizations for their result so far, and cancel the other visible jobs and those already stopping.

    A canceled job's `on_failure` is called with `Cancelled`, so that it cleans up.
    """
    from snapsplat.interface.protocol import Stop

    operations.cancel_operations()
    canceled_jobs = [job for job in get_visible_jobs() if job.is_stopping or not job.on_preview]
    cancel_jobs(lambda job: job in canceled_jobs)
    for request_id, job in active_jobs.items():
        if job.on_preview and _engine:
            job.is_stopping = True
            _engine.send_message(Stop(id=request_id))
    for job in canceled_jobs:
        job.on_failure(Cancelled())


def is_using_gpu() -> bool:
    """Return whether the running engine has selected a GPU."""
    from snapsplat.interface.protocol import CPU_DEVICE_NAME

    return _device_names.get(preferences.get_device(), CPU_DEVICE_NAME) != CPU_DEVICE_NAME


def get_engine_status() -> str:
    """Return the engine's state and device as a label for the panel."""
    if _engine is None or _engine.process.poll() is not None:
        return "Not running"
    device_name = _device_names.get(preferences.get_device())
    return ("Working" if get_visible_jobs() else "Ready") + (f" on {device_name}" if device_name else "")


def stop_engine() -> None:
    """Terminate the engine process and discard all jobs. The next job starts a new process."""
    global _engine
    active_jobs.clear()
    _device_names.clear()
    if _engine:
        _engine.terminate_process()
    _engine = None
    while idle_auxiliary_engines:
        idle_auxiliary_engines.pop().terminate_process()


def process_messages(wait: bool = False) -> None:
    """Dispatch the engine's queued messages. With `wait`, block while the queue is empty.

    Pending steps run first, so that results are applied in order. Return after one time slice, result or error.
    """
    import queue

    from snapsplat.interface.protocol import ProgressUpdate, Response, WarningMessage

    from .engine_process import EngineExit

    if scheduler.tasks:
        scheduler.run_time_slice()
        return
    if not wait:
        operations.run_time_slice()
    while _engine and active_jobs and not scheduler.tasks:
        try:
            message = _engine.inbox.get(wait)
        except queue.Empty:
            _dispatch_previews(_engine)
            return
        if isinstance(message, EngineExit):
            aborted_jobs = list(active_jobs.values())
            stop_engine()
            for aborted_job in aborted_jobs:
                aborted_job.on_failure(EngineError(message.reason))
            return
        job = active_jobs.get(getattr(message, "id", 0))
        if job and isinstance(message, ProgressUpdate):
            _update_progress(job, message)
        elif job and isinstance(message, WarningMessage):
            status.add_message(message.message, "INFO" if message.is_routine else "WARNING")
        elif job and isinstance(message, Response):
            del active_jobs[message.id]
            if message.status != "canceled":
                _complete_job(job, message)
                return


def _update_progress(job: Job, update: "ProgressUpdate") -> None:
    if job.stage != update.stage:
        job.stage_start_time = time.monotonic()
        if job.on_stage:
            job.on_stage()
    job.stage, job.fraction = update.stage, update.done / max(1, update.total)
    job.remaining_seconds, job.psnr = update.remaining_seconds, update.psnr
    if update.remaining_seconds is not None:
        progress_listener.update_estimate(update.remaining_seconds, update.psnr)
    progress_listener.step(update.stage, update.done, update.total)


def _dispatch_previews(engine: "EngineProcess") -> None:
    for request_id, job in list(active_jobs.items()):
        if job.on_preview and (splats := engine.previews.pop(request_id, None)) is not None:
            job.on_preview(splats)


def _complete_job(job: Job, response: "Response") -> None:
    if response.status == "done":
        job.on_success(response.result)
    else:
        job.on_failure(to_response_error(response))


def to_response_error(response: "Response") -> Exception:
    if response.status == "invalid_input":
        return InputError(response.error, parameter=response.parameter)
    return EngineError(response.error)


def _submit_request(request: "TaskRequest[Any]", job: Job, slot: str | None) -> int:
    from snapsplat.interface.protocol import Request

    request_id = next(_request_ids)
    ensure_engine().send_message(Request(id=request_id, task=request, slot=slot))
    active_jobs[request_id] = job
    return request_id


def _wait_for_job(request_id: int) -> None:
    while request_id in active_jobs:
        process_messages(wait=True)


def _start_polling() -> None:
    if not bpy.app.timers.is_registered(_poll_engine):
        bpy.app.timers.register(_poll_engine, persistent=True)


def _poll_engine() -> float | None:
    """Timer callback: process messages, and return the delay until the next call, or None when no work is left."""
    previous_progress = _get_progress_snapshot()
    # Results must not be applied during a render, which reads the point clouds from another thread.
    if not bpy.app.is_job_running("RENDER"):
        _call_and_report_errors(process_messages)
    if _get_progress_snapshot() != previous_progress:
        status.redraw_panels()
    return POLL_INTERVAL_SECONDS if has_pending_work() else None


def _call_and_report_errors(function: Callable[[], None]) -> bool:
    """Return whether `function` succeeded."""
    try:
        function()
        return True
    except (InputError, EngineError) as error:
        status.show_popup(str(error))
    except Exception:  # Blender unregisters a timer that raises, and the other jobs would never complete
        import traceback

        traceback.print_exc()
    return False


def _get_progress_snapshot() -> tuple[int, int, list[tuple[int, str, float]]]:
    job_states = [(request_id, job.stage, job.fraction) for request_id, job in active_jobs.items()]
    return len(scheduler.tasks), len(operations.pending_operations), job_states


@bpy.app.handlers.persistent
def _reset_before_load(*_: object) -> None:
    scheduler.discard_tasks()
    if active_jobs:
        cancel_jobs(lambda job: True)
    status.messages.clear()
    operations.cancel_operations()


handlers = {"load_pre": _reset_before_load}
timers = (_poll_engine,)


def register() -> None:
    atexit.register(stop_engine)


def unregister() -> None:
    atexit.unregister(stop_engine)
    scheduler.discard_tasks()
    operations.cancel_operations()
    call_until_no_error(operations.finish_operations)  # quitting Blender must not lose an export
    stop_engine()
