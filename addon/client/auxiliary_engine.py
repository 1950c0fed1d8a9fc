"""Run short tasks in a second engine process, from any thread, without waiting for the jobs of the first."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snapsplat.core.progress import Progress

from . import jobs

if TYPE_CHECKING:
    from snapsplat.interface.protocol import TaskRequest

    from .engine_process import EngineProcess


def create_task_runner() -> "Callable[[TaskRequest[Any], Progress], Any]":
    """Return a function that runs a request and returns its result, without accessing Blender's data."""
    return partial(_run_task, jobs.require_engine_python())


def _run_task[Result](python: Path, request: "TaskRequest[Result]", progress: Progress) -> Result:
    from snapsplat.interface.protocol import Request, Response, WarningMessage

    from .engine_process import EngineExit

    engine = _acquire_engine(python)
    engine.send_message(Request(id=1, task=request, slot=None))
    while not isinstance(message := engine.inbox.get(), Response):
        if isinstance(message, EngineExit):
            raise jobs.EngineError(message.reason)
        if isinstance(message, WarningMessage):
            progress.note(message.message)
    jobs.idle_auxiliary_engines.append(engine)
    if message.status != "done":
        raise jobs.to_response_error(message)
    return message.result


def _acquire_engine(python: Path) -> "EngineProcess":
    """Take an idle process of the interpreter `python`, or start one."""
    with suppress(IndexError):
        while (engine := jobs.idle_auxiliary_engines.pop()).python != python or engine.process.poll() is not None:
            engine.terminate_process()
        return engine
    return jobs.start_engine_process(python)
