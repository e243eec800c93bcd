"""Calls that go on in the background."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from distcomm.errors import DistcommError, raised_by_handler, warn
from distcomm.gpu.handoff import Handoff
from distcomm.gpu.streams import OWN_THREAD
from distcomm.public import public
from distcomm.tensors.gpu_memory import used_on_current_stream
from distcomm.tensors.libraries import callers_grad_mode
from distcomm.tensors.trees import tensors_of


class _Unseen:
    """Warns of an error that nobody waited for.

    Only a work that has failed has a finalizer, since Python drops whatever a signal handler raises inside one.
    """

    def __init__(self, error: BaseException) -> None:
        self.text: str | None = repr(error)

    def __del__(self) -> None:
        if self.text:
            warn(f"an async call failed, and was never waited for: {self.text}")


class Work:
    """A call made with `async_op=True`. Leave its tensors alone until `wait` returns."""

    def __init__(self, _handoffs: Sequence[Handoff] = (), _new_results: bool = False) -> None:
        self._handoffs, self._new_results, self._process = _handoffs, _new_results, _process
        self._done = False  # The host's part is. The GPU's may only have been queued.
        self._latch = threading.Lock()  # held until then; an Event costs ten times as much
        self._latch.acquire()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []
        self._result: Any = None
        self._error: BaseException | None = None
        self._unseen: _Unseen | None = None

    @public()
    def done(self) -> bool:
        """Whether the call has finished, with a result or an error, on the GPU too. Does not block.

        >>> work = world.barrier(async_op=True)
        >>> work.wait()
        >>> work.done()
        True
        """
        return self._done and all(handoff.has_finished() for handoff in self._handoffs)

    @public()
    def wait(self) -> Any:
        """Returns the call's result or raises its error, as often as asked.

        For GPU tensors it makes the current stream wait for the call, and does not wait for the GPU itself.

        >>> world.all_reduce(1, async_op=True).wait()
        2
        """
        while not self._done:
            if self._latch.acquire(timeout=0.1):  # a signal may be delivered to another thread
                self._latch.release()
            elif self._process is not _process:
                raise DistcommError("this process was forked while the call was under way; only its parent can wait")
        for handoff in self._handoffs:
            handoff.join()
        self._raise_error()
        if self._new_results:
            for tensor in tensors_of(self._result):
                used_on_current_stream(tensor)
        return self._result

    def _raise_error(self) -> None:
        if self._error and self._unseen:
            self._unseen.text = None
            raise self._error

    def _on_done(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self._done:
                self._callbacks.append(callback)
                return
        callback()

    def _giving(self, result: Any) -> "Work":
        """A work that ends as this one does, but with another result."""
        other = Work(self._handoffs)

        def outcome() -> Any:
            self._raise_error()
            return result

        self._on_done(lambda: other._run(outcome))
        return other

    def _finish(self, result: Any = None, error: BaseException | None = None) -> None:
        self._unseen = None if error is None else _Unseen(error)
        with self._lock:
            self._result, self._error, self._done = result, error, True
        self._latch.release()
        while self._callbacks:
            try:
                self._callbacks.pop(0)()
            except Exception as failure:  # the thread must live on, for the calls behind this one
                warn(f"a completion callback raised {failure!r}")

    def _run(self, job: Callable[[], Any]) -> None:
        try:
            result = job()
        except BaseException as error:
            self._finish(error=error)
        else:
            self._finish(result)

    def _run_at_once(self, job: Callable[[], Any]) -> "Work":
        """Runs it on the caller's thread, where an interrupt is raised and not kept."""
        try:
            result = job()
        except Exception as error:
            if raised_by_handler(error):
                raise
            self._finish(error=error)
        else:
            self._finish(result)
        return self


def finished_work(result: Any) -> Work:
    work = Work()
    work._finish(result)
    return work


def failed_work(error: BaseException) -> Work:
    """An interrupt is raised here, though."""
    if not isinstance(error, Exception) or raised_by_handler(error):
        raise error from None
    work = Work()
    work._finish(error=error)
    return work


def without_thread(work: Work, job: Callable[[], Any]) -> Work:
    warn("a background thread cannot be started, so this async call is made at once")
    return work._run_at_once(job)


Job = tuple[Work, Callable[[], Any]]


def new_job(work: Work, run: Callable[[], Any]) -> Job:
    grad_mode = callers_grad_mode()

    def as_the_caller() -> Any:
        with grad_mode():
            return run()

    return work, as_the_caller


class Worker:
    """Runs jobs in order, on a thread that starts with the first. It has no lock, so a signal handler may use it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """A forked child has none of its parent's threads."""
        self.jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._started = False
        self._threads: list[threading.Thread] = []  # If several were started at once, only the first serves.

    def start(self) -> bool:
        """Whether the thread runs. It cannot start if the process is short of memory, or has too many threads."""
        if not self._started:
            try:
                threading.Thread(target=self._serve, name=OWN_THREAD, daemon=True).start()
            except Exception as error:
                # When a signal handler raises inside `threading`, the clean-up there can fail and raise in its place.
                for cause in (error, error.__context__):
                    if cause and raised_by_handler(cause):
                        raise cause from None
                return False
            self._started = True
        return True

    def submit(self, run: Callable[[], Any], handoff: Handoff | None = None, new_results: bool = False) -> Work:
        """The job is run at once if a graph is to capture it, or there is no thread."""
        work = Work([handoff] if handoff else [], new_results)
        if handoff and handoff.captured:
            return work._run_at_once(run)
        if not self.start():
            return without_thread(work, run)
        self.jobs.put(new_job(work, run))
        return work

    def _serve(self) -> None:
        self._threads.append(threading.current_thread())
        while self.is_current() and (job := self.jobs.get()):
            job[0]._run(job[1])
            del job  # Otherwise its tensors would live until the next job.

    def stop(self) -> None:
        """The thread ends after the jobs submitted so far."""
        self.jobs.put(None)

    def is_current(self) -> bool:
        return self._threads[:1] == [threading.current_thread()]


local_worker = Worker()  # It runs the async pipelines that have no collective.
os.register_at_fork(after_in_child=local_worker.reset)

forked = False  # set in a child of a process that had groups
_process = object()  # It stands for this process, and is quicker to get than its id.


def _renew_process() -> None:
    global _process
    _process = object()


os.register_at_fork(after_in_child=_renew_process)


def check_not_forked() -> None:
    if forked:
        raise DistcommError("this process was forked from a rank; only the rank itself may use distcomm's groups")
