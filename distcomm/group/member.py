"""One rank's membership of a group: whether it is open, and the order in which its calls run."""

import copy
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from distcomm import _native
from distcomm.errors import CollectiveTimeout, DistcommError, PeerError
from distcomm.group import lifetime
from distcomm.group.startup import Site
from distcomm.group.work import Work, Worker, check_not_forked

Result = TypeVar("Result")


class Member:
    def __init__(self, site: Site) -> None:
        self.site, self.presence, self.channel = site, site.presence, site.presence.channel
        self.wire = site.host.wire
        self.presence.finished = lambda: self.wire.finished
        self.rank, self.size = self.channel.rank, self.channel.size
        self.on_retire: list[Callable[[], None]] = []
        self.closing = False  # no new calls
        self.has_left = False  # the other ranks have been told
        self._ended: DistcommError | None = None
        self._silent = False
        self._turn = threading.RLock()
        self._state = threading.RLock()
        self._queued = 0
        self._worker = Worker()
        if site.timeline:
            self.wire.claims += 1  # the compiled shortcut records nothing
        lifetime.opened(self)

    def check_usable(self, call: str) -> None:
        check_not_forked()
        if self._ended:
            error = copy.copy(self._ended)
            error.args = (f"{call}: this group can no longer be used, after: {self._ended}",)
            raise error
        if self.closing and not self._worker.is_current():
            raise DistcommError(f"{call}: this group is closed")

    def check_threads(self) -> None:
        mpi = self.channel.mpi
        if mpi.Query_thread() != mpi.THREAD_MULTIPLE:
            raise DistcommError("async_op needs MPI's thread level 'multiple', which is mpi4py's default")

    def now(self, job: Callable[[], Result]) -> Result:
        """Runs a collective after those issued before it."""
        if self._queued and not self._worker.is_current():
            # The job itself stays on this thread, since the current GPU and streams are the thread's own.
            self.later(lambda: None).wait()
        self.wire.claims += 1
        try:
            with self._turn:
                while self.wire.running:  # another thread is in the compiled shortcut
                    time.sleep(1e-4)
                return job()
        finally:
            self.wire.claims -= 1

    def later(self, job: Callable[[], Any], new_results: bool = False) -> Work:
        check_not_forked()
        self.check_threads()

        def in_background() -> Any:
            self.wire.wait_in_background(True)
            try:
                return self.now(job)
            finally:
                self.wire.wait_in_background(False)

        with self._state:
            if not self.closing and not self._ended:
                self._queued += 1
                self.wire.claims += 1
                work = self._worker.submit(in_background, new_results)
                work._on_done(self._dequeue)  # no sooner, or a later call could be done first
                return work
        self.check_usable("an async call")
        raise DistcommError("an async call: this group is closed")

    def _dequeue(self) -> None:
        with self._state:
            self._queued -= 1
            self.wire.claims -= 1

    def fail(self, call: str, cause: BaseException, *in_use: object) -> BaseException:
        """Ends the group, since a call stopped half-way. Gives the error to raise."""
        self.channel.unfinished.append(in_use)
        error = cause
        if isinstance(cause, CollectiveTimeout):
            error = CollectiveTimeout(f"{call}: {cause}", cause.missing)
        elif isinstance(cause, DistcommError):
            error = type(cause)(f"{call}: {cause}")
        elif isinstance(cause, _native.MpiFailure | self.channel.mpi.Exception):
            text = self.channel.mpi.Get_error_string(int(cause.args[0]))
            error = PeerError(f"{call}: MPI failed, probably because a rank has died: {text}")
        if isinstance(cause, CollectiveTimeout) or (error is not cause and not isinstance(cause, DistcommError)):
            lifetime.doom(f"of {error}")
        with self._state:
            if not self._ended:
                interrupted = DistcommError(f"{call} was interrupted by {cause!r}")
                self._ended = copy.copy(error) if isinstance(error, DistcommError) else interrupted
                self.wire.claims += 1
                self._leave(f"gave up in {self._ended}", error)
        return error

    def close(self, reason: str = "closed the group") -> None:
        with self._state:
            if self.closing or self.channel.mpi.Is_finalized():
                return
            self.closing = True
            self.wire.claims += 1
            if self._queued:
                self._worker.submit(lambda: self._leave(reason))
            else:
                self._leave(reason)
            self._worker.stop()
        lifetime.closed(self)
        if self.site.timeline:
            self.site.timeline.flush()

    def _leave(self, reason: str, cause: BaseException | None = None) -> None:
        with self._state:
            if not self.has_left:
                self._silent = self.site.host.post.idle
                self.presence.leave(reason, cause, last=self._silent)
                self.has_left = True

    def disown(self) -> None:
        """In a forked child, where the locks may be held by threads that do not exist."""
        self.wire.claims += 1
        self.closing, self._queued = True, 0
        self._turn, self._state = threading.RLock(), threading.RLock()

    def retire(self) -> bool:
        """Frees what a closed group holds, once no rank will send to it again. MPI reuses a freed communicator's
        identity, so a late message could otherwise reach a later group.
        """
        if not self.has_left or self.wire.running or not self.site.host.post.idle:
            return False
        if not self._silent:
            self._silent = True
            self.presence.fall_silent()
        if not self.presence.settled():
            return False
        if self.channel.unfinished and self._ended and not isinstance(self._ended, PeerError):
            _kept_for_good.append(self)
            return True
        for release in self.on_retire:
            release()
        self.on_retire.clear()
        self.presence.finished = lambda: 0  # the cycle through the compiled wire is one that Python cannot collect
        self.site.host.release()
        self.channel.comm.Free()
        return True


_kept_for_good: list[Member] = []  # MPI may still use the buffers of their abandoned messages
