"""Ends the job if the GPU waits too long for another rank.

A call that has been queued has also returned, so there is nobody left to raise an error to. The stream is never let go
on, since the program would then read an unfinished result. The watchdog makes no CUDA call, which could get stuck too.
It does need the GIL, so native/gpu/backstop.h ends the job if it cannot get that.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

import distcomm._native as _native
from distcomm.errors import name_ranks
from distcomm.gpu.progress import MESSAGE_STAMPS, Enqueued, Progress
from distcomm.gpu.streams import OWN_THREAD
from distcomm.runtime import members
from distcomm.runtime.presence import ANSWER_TIME, Presence

_PERIOD = 0.05  # seconds
_GRACE = 1.0  # The backstop waits so many seconds more than the watchdog, which can say more.
_QUESTION, _ANSWER = "has your GPU reached", "my GPU has reached"  # the subjects of notes


class Watch:
    """Watches one link for as long as the link, or a graph that uses it, exists."""

    def __init__(self, progress: Progress, presence: Presence, check_errors: Callable[[], None]) -> None:
        self._progress = weakref.ref(progress)
        self._presence: Presence | None = presence
        self._check_errors: Callable[[], None] | None = check_errors
        mpi = presence.channel.mpi
        self._may_use_mpi = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self._lock = threading.RLock()
        self._moved_at = time.monotonic()
        self._asked = False
        _watches.append(self)
        _renew_backstop()
        _start()

    def close(self) -> None:
        """After this, it sends no note and leaves the transport alone."""
        with self._lock:
            self._presence = self._check_errors = None

    def for_backstop(self) -> tuple[memoryview, float, str] | None:
        progress, presence = self._progress(), self._presence
        if not progress:
            return None
        if not presence:
            return progress.inside_word, _GRACE, "distcomm: ending the job, because a graph of a closed group was run"
        rank, timeout = presence.channel.rank, presence.timeout
        found = f"a call has been stuck on the GPU of rank {rank} for the timeout of {timeout:g} s"
        why = "The missing ranks are unknown, since a thread there holds Python's GIL"
        return progress.inside_word, timeout + _GRACE, f"distcomm: ending the job, because {found}. {why}"

    def look(self) -> str | None:
        """Gives the reason to end the job, if there is one."""
        if not (progress := self._progress()):
            _watches.remove(self)
            return None
        with self._lock:
            stamp, now = progress.inside, time.monotonic()
            if progress.has_moved() or not stamp:
                self._moved_at, self._asked = now, False
            call = progress.find(stamp)
            if not self._presence:
                return (
                    f"{_title(call, stamp)} was run after its group had been closed" if call and call.captured else None
                )
            if self._may_use_mpi:
                with suppress(self._presence.channel.mpi.Exception):  # A rank has died, and the watch must go on.
                    _answer(self._presence, progress)
            return call and self._judge(self._presence, call, stamp, now - self._moved_at)

    def _judge(self, presence: Presence, call: Enqueued, stamp: int, waited: float) -> str | None:
        rank, timeout = presence.channel.rank, presence.timeout
        peers = [peer for peer in call.peers if peer != rank]
        try:
            assert self._check_errors
            self._check_errors()
        except RuntimeError as error:
            return f"{_title(call, stamp)} failed on the GPU of rank {rank}, with {name_ranks(peers)}: {error}"
        if not self._asked and self._may_use_mpi and waited > timeout - min(ANSWER_TIME, timeout / 2):
            self._asked = True
            for peer in peers:
                while presence.collect(peer, _ANSWER):  # These are late answers to an earlier question.
                    pass
                with suppress(presence.channel.mpi.Exception):
                    presence.post(peer, _QUESTION, stamp)
        if waited < timeout - _PERIOD:
            return None
        missing = [peer for peer in peers if presence.collect(peer, _ANSWER) != [True]]
        found = f"{name_ranks(missing)} did not arrive" if missing else "all ranks arrived, but their data did not"
        if not self._may_use_mpi:
            found = f"not all of {name_ranks(call.peers)} arrived"
        return f"{_title(call, stamp)} is stuck on the GPU of rank {rank}: {found} within the timeout of {timeout:g} s"


def _title(call: Enqueued, stamp: int) -> str:
    title = call.name if stamp >= MESSAGE_STAMPS else f"{call.name} #{stamp}"
    return f"a graph's replay of {title}" if call.captured else title


def _answer(presence: Presence, progress: Progress) -> None:
    presence.read_notes()
    for peer in presence.senders_of(_QUESTION):
        for stamp in presence.collect(peer, _QUESTION):
            presence.post(peer, _ANSWER, progress.has_reached(stamp))


_watches: list[Watch] = []
_threads: list[threading.Thread] = []


def _start() -> None:
    if not _threads:
        thread = threading.Thread(target=_serve, name=OWN_THREAD, daemon=True)
        thread.start()
        _threads.append(thread)


def _serve() -> None:
    while True:
        time.sleep(_PERIOD)
        for watch in list(_watches):
            if reason := watch.look():
                members.end_job(reason)
        _renew_backstop()


def _renew_backstop() -> None:
    _native.renew_backstop([fields for watch in list(_watches) if (fields := watch.for_backstop())])
