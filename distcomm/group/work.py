"""Calls that go on in the background."""

import queue
import threading
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from distcomm.engines.streams import adopt
from distcomm.errors import DistcommError
from distcomm.tensors.libraries import callers_grad_mode
from distcomm.tensors.ragged import Ragged
from distcomm.tensors.trees import leaves


class Work:
    """A call made with `async_op=True`. Leave its tensors alone until `wait` returns."""

    def __init__(self, _new_results: bool = False) -> None:
        self._new_results = _new_results
        self._done = False
        self._latch = threading.Lock()  # held until then; an Event costs ten times as much
        self._latch.acquire()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []
        self._result: Any = None
        self._error: BaseException | None = None
        self._seen = False
        self._hurry: Callable[[Work], None] | None = None  # tried once, by the first to wait

    def done(self) -> bool:
        """Whether the call has finished, with a result or an error. Does not block."""
        return self._done

    def wait(self) -> Any:
        """Returns the call's result or raises its error, as often as asked."""
        hurry, self._hurry = self._hurry, None
        if hurry:
            hurry(self)
        while not self._done:
            if self._latch.acquire(timeout=0.1):  # a signal may be delivered to another thread
                self._latch.release()
            else:
                check_not_forked()
        self._seen = True
        if self._error:
            raise self._error
        if self._new_results:
            adopt([leaf.values if isinstance(leaf, Ragged) else leaf for leaf in leaves(self._result)])
        return self._result

    def _on_done(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self.done():
                self._callbacks.append(callback)
                return
        callback()

    def _finish(self, result: Any = None, error: BaseException | None = None) -> None:
        with self._lock:
            self._result, self._error, self._done = result, error, True
        self._hurry = None
        self._latch.release()
        while self._callbacks:
            try:
                self._callbacks.pop(0)()
            except Exception as failure:  # the thread must live on, for the calls behind this one
                warnings.warn(f"distcomm: a completion callback raised {failure!r}", RuntimeWarning, stacklevel=1)

    def _run(self, job: Callable[[], Any]) -> None:
        try:
            result = job()
        except BaseException as error:
            self._finish(error=error)
        else:
            self._finish(result)

    def __del__(self) -> None:
        if self._error and not self._seen:
            message = f"distcomm: an async call failed, and was never waited for: {self._error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def finished_work(job: Callable[[], Any]) -> Work:
    work = Work()
    work._run(job)
    return work


def failed_work(error: BaseException) -> Work:
    """An interrupt is raised here, though."""
    if not isinstance(error, Exception):
        raise error from None
    work = Work()
    work._finish(error=error)
    return work


class Worker:
    """Runs jobs in order, on a thread that starts with the first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """A forked child has none of its parent's threads."""
        self._jobs: deque[tuple[Work, Callable[[], Any]]] = deque()
        self._wakes: queue.SimpleQueue[bool] = queue.SimpleQueue()  # one for each job, and False to stop
        self._lock, self._running = threading.Lock(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._runner: int | None = None

    def submit(self, job: Callable[[], Any], new_results: bool = False, due: Callable[[], bool] | None = None) -> Work:
        """If the job is next and `due` when somebody waits for it, it runs on that thread."""
        check_not_forked()
        work, grad_mode = Work(new_results), callers_grad_mode()
        work._hurry = due and partial(self._hurry, due)

        def as_the_caller() -> Any:
            with grad_mode():
                return job()

        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="distcomm", daemon=True)
                self._thread.start()
            self._jobs.append((work, as_the_caller))
            self._wakes.put(True)
        return work

    def _hurry(self, due: Callable[[], bool], work: Work) -> None:
        if not forked and not self._running.locked():
            with self._running:
                if self._jobs and self._jobs[0][0] is work and due():
                    self._run_next()

    def _serve(self) -> None:
        while self._wakes.get():
            if self._jobs:
                with self._running:
                    self._run_next()

    def _run_next(self) -> None:
        if self._jobs:
            work, job = self._jobs.popleft()
            self._runner = threading.get_ident()
            try:
                work._run(job)
            finally:
                self._runner = None

    def stop(self) -> None:
        """The thread ends after the jobs submitted so far."""
        self._wakes.put(False)

    def is_current(self) -> bool:
        """Whether this thread is running one of the jobs."""
        return threading.get_ident() == self._runner

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread


forked = False  # set in a child of a process that had groups


def check_not_forked() -> None:
    if forked:
        raise DistcommError("this process was forked from a rank; only the rank itself may use distcomm's groups")
