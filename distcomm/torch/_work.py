"""distcomm's `Work` as PyTorch's."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

import distcomm as dc
from distcomm.public import methods_not_compiled

_this_thread = threading.local()

# Completing a future runs the user's callbacks, which may compute at length or wait for another
# collective, as PowerSGD's do. So that never happens on the thread that communicates.
_callback_thread = ThreadPoolExecutor(
    max_workers=1,
    thread_name_prefix="distcomm-futures",
    initializer=lambda: setattr(_this_thread, "runs_callbacks", True),
)


class Work(dist.Work):
    """A call that fills `results`. `pending` is `None` if it ran synchronously.

    If the call's own result needs more work, `finish` does that once, on the first thread that sees the call complete.
    """

    def __init__(
        self, pending: dc.Work | None, results: list[torch.Tensor], finish: Callable[[Any], None] | None = None
    ) -> None:
        super().__init__()
        self._pending = pending
        self._results = results
        self._finish, self._finishing = finish, threading.Lock()
        self._finished: Any = None  # It is a CUDA event.

    def is_completed(self) -> bool:
        done = self._pending is None or self._pending.done()
        if done and self._finish:
            with contextlib.suppress(Exception):  # `wait` raises it again.
                self.wait()
        return done and (not self._finished or self._finished.query())

    def wait(self, timeout: timedelta | None = None) -> bool:
        """For GPU tensors it makes the current stream wait, and does not wait for the GPU itself."""
        if self._pending:
            self._wait_for(self._pending, timeout)
        if self._finished:
            torch.cuda.current_stream(self._gpu()).wait_event(self._finished)
        return True

    def _wait_for(self, pending: dc.Work, timeout: timedelta | None) -> None:
        if timeout is not None and timeout > timedelta(0):  # PyTorch spells "no limit" as zero or less
            finished = threading.Event()
            pending._on_done(finished.set)
            if not finished.wait(timeout.total_seconds()):
                raise dist.DistBackendError(f"distcomm: the call is still pending after {timeout.total_seconds():g} s")
        result = pending.wait()
        with self._finishing:
            if self._finish:
                self._finish(result)
                self._finish = None
                self.follow_current_stream()

    def follow_current_stream(self) -> None:
        """The results are ready once that stream has done what it has now queued. `wait` may come on another."""
        if device := self._gpu():
            self._finished = torch.cuda.current_stream(device).record_event()

    def _gpu(self) -> torch.device | None:
        return next((tensor.device for tensor in self._results if tensor.is_cuda), None)

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def get_future(self) -> Future[list[torch.Tensor]]:
        device = self._gpu()
        finished: Future[Any] = Future(devices=[device] if device else [])
        if self._pending is None:
            finished.set_result(self._results)  # With tensors as its value, it follows the stream that the call is on.
            return finished
        # C++ callers such as DDP see an error only if a callback raised it: `set_exception` gives them a value.
        future = finished.then(lambda _: self.result())
        if self._pending._done or hasattr(_this_thread, "runs_callbacks"):
            finished.set_result(None)
        else:
            self._pending._on_done(lambda: _complete(finished, device))
        return future


methods_not_compiled(Work)


def _complete(finished: Future[None], device: torch.device | None) -> None:
    def on_device() -> None:
        if device:  # Callbacks get the GPU that is current here, and a new thread's is GPU 0.
            torch.cuda.set_device(device)
        finished.set_result(None)

    try:
        _callback_thread.submit(on_device)
    except RuntimeError:  # the interpreter is exiting, and has stopped that thread
        on_device()
