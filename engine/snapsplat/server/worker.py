"""The request queue. Requests run one at a time, in order of arrival."""

import threading
import time
import traceback
from collections.abc import Callable

from snapsplat.core.errors import Cancelled, InputError, Stopped
from snapsplat.core.progress import Progress
from snapsplat.core.splats import Splats
from snapsplat.interface.protocol import (
    Cancel,
    PreviewMessage,
    ProgressUpdate,
    RefineRequest,
    Request,
    Response,
    Stop,
    WarningMessage,
)
from snapsplat.server.cache import ReconstructionCache
from snapsplat.server.tasks import create_task_handlers

PROGRESS_INTERVAL_SECONDS = 0.05  # minimum time between two updates of the same stage
# Substrings of the allocation errors of torch (CPU and CUDA) and OpenCV, which do not raise MemoryError.
OUT_OF_MEMORY_MESSAGES = ("can't allocate memory", "not enough memory", "out of memory", "insufficient memory")


class _RequestProgress(Progress):
    """Sends the progress of one request to the client, and raises `interruption` from `step` once that is set."""

    def __init__(self, request: Request, send_message: Callable[[object], None]) -> None:
        self.request_id, self._send_message = request.id, send_message
        self.accepts_previews = isinstance(request.task, RefineRequest) and request.task.send_previews
        self.interruption: type[Cancelled] | None = None
        self._remaining_seconds: float | None = None
        self._psnr: float | None = None
        self._stage, self._last_update_time = "", 0.0

    def step(self, stage: str, done: int, total: int) -> None:
        if self.interruption:
            raise self.interruption
        if stage != self._stage or time.monotonic() - self._last_update_time > PROGRESS_INTERVAL_SECONDS:
            self._stage, self._last_update_time = stage, time.monotonic()
            self._send_message(ProgressUpdate(self.request_id, stage, done, total, self._remaining_seconds, self._psnr))

    def update_estimate(self, remaining_seconds: float, psnr: float | None) -> None:
        self._remaining_seconds, self._psnr = remaining_seconds, psnr

    def preview(self, splats: Splats) -> None:
        self._send_message(PreviewMessage(self.request_id, splats))

    def note(self, message: str) -> None:
        self._send_message(WarningMessage(self.request_id, message))

    def inform(self, message: str) -> None:
        self._send_message(WarningMessage(self.request_id, message, is_routine=True))


class Worker:
    """Runs requests and sends their responses through `send_message`. It owns the reconstruction cache."""

    def __init__(self, send_message: Callable[[object], None]) -> None:
        self._send_message = send_message
        self._cache = ReconstructionCache()
        self.task_handlers = create_task_handlers(self._cache)
        self._queue: list[Request] = []
        self._active_progress: _RequestProgress | None = None
        self._queue_changed = threading.Condition()

    def handle_message(self, message: Request | Cancel | Stop) -> None:
        """Queue, cancel or stop a request. This runs on a different thread than `process_requests`."""
        with self._queue_changed:
            if isinstance(message, Cancel | Stop):
                canceled_requests = [request for request in self._queue if request.id == message.id]
                if self._active_progress and self._active_progress.request_id == message.id:
                    self._active_progress.interruption = Stopped if isinstance(message, Stop) else Cancelled
            else:
                canceled_requests = [
                    request for request in self._queue if message.slot and request.slot == message.slot
                ]
                self._queue.append(message)
            for request in canceled_requests:
                self._queue.remove(request)
                self._send_message(Response(request.id, "canceled"))
            self._queue_changed.notify()

    def process_requests(self) -> None:
        """Run queued requests until the process exits."""
        while True:
            with self._queue_changed:
                self._queue_changed.wait_for(lambda: self._queue)
                request = self._queue.pop(0)
                self._active_progress = _RequestProgress(request, self._send_message)
            self._run_request(request, self._active_progress)

    def _run_request(self, request: Request, progress: Progress) -> None:
        try:
            result = self.task_handlers[type(request.task)](request.task, progress)
            self._send_message(Response(request.id, "done", result))
        except Cancelled:
            self._send_message(Response(request.id, "canceled"))
        except InputError as error:
            self._send_message(Response(request.id, "invalid_input", error=str(error), parameter=error.parameter))
        except Exception as error:
            traceback.print_exc()
            if _is_out_of_memory(error):
                self._cache.clear_entries()
                message = (
                    "The engine ran out of memory: lower the resolution or the sub-pixel factor, or use fewer views"
                )
            else:
                first_line = str(error).partition("\n")[0]
                message = f"The engine failed ({type(error).__name__}: {first_line})"
            self._send_message(Response(request.id, "failed", error=message))


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(text in str(error).lower() for text in OUT_OF_MEMORY_MESSAGES)
