"""Calls that go on in the background."""

import queue
import threading
import warnings
from collections.abc import Callable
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

    def done(self) -> bool:
        """Whether the call has finished, with a result or an error. Does not block."""
        return self._done

    def wait(self) -> Any:
        """Returns the call's result or raises its error, as often as asked."""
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
        self._jobs: queue.SimpleQueue[tuple[Work, Callable[[], Any]] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], Any], new_results: bool = False) -> Work:
        check_not_forked()
        work, grad_mode = Work(new_results), callers_grad_mode()

        def as_the_caller() -> Any:
            with grad_mode():
                return job()

        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="distcomm", daemon=True)
                self._thread.start()
            self._jobs.put((work, as_the_caller))
        return work

    def _serve(self) -> None:
        while item := self._jobs.get():
            item[0]._run(item[1])
            del item  # or its tensors would live until the next job

    def stop(self) -> None:
        """The thread ends after the jobs submitted so far."""
        self._jobs.put(None)

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread


forked = False  # set in a child of a process that had groups


def check_not_forked() -> None:
    if forked:
        raise DistcommError("this process was forked from a rank; only the rank itself may use distcomm's groups")
