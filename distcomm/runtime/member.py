"""One rank's membership of a group: whether it is open, and the order in which its calls run."""

import copy
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import distcomm._native as _native
from distcomm.errors import CollectiveTimeout, DistcommError, PeerError
from distcomm.gpu.handoff import Handoff
from distcomm.gpu.queue_lock import beside_torchs_nccl
from distcomm.runtime import members
from distcomm.runtime.site import Site
from distcomm.runtime.work import Work, Worker, check_not_forked, new_job, without_thread

Result = TypeVar("Result")


class Member:
    def __init__(self, site: Site) -> None:
        self.site, self.presence, self.channel = site, site.presence, site.presence.channel
        self.wire = site.host.wire
        self.presence.finished = lambda: self.wire.finished
        self.rank, self.size = self.channel.rank, self.channel.size
        self.on_retire: list[Callable[[], None]] = []
        # Other ranks may free their memory after that note. Each of these is tried until it gives True.
        self.before_last_note: list[Callable[[], bool]] = []
        self.user: Callable[[], object] = lambda: True  # a weak reference to what makes the calls
        self.closing = False  # no new calls
        self.has_left = False  # the other ranks have been told
        self._ended: DistcommError | None = None
        self._silent = self._sends_no_more = False
        self._state = threading.RLock()
        self._queued = 0
        self._worker = Worker()
        if site.timeline:
            self.wire.claims += 1  # The first attempt of a call records nothing.
        members.opened(self)

    def check_usable(self, call: str) -> None:
        check_not_forked()
        if self.wire.out_of_step and not self._ended:  # A second exception has cut short the report of the first.
            self.fail("an earlier call", DistcommError("it was interrupted"))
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
        if self.wire.holder:
            self._check_not_nested()
        if self._queued and not self._worker.is_current():
            # The job itself stays on this thread, since the current GPU and streams are the thread's own.
            self.later(lambda: None, handoff=None).wait()
        return self.wire.take_turn(job)

    def _check_not_nested(self) -> None:
        if self.wire.holder == threading.get_ident():
            raise DistcommError(
                "this thread is inside another collective of this group, as in a signal handler; nothing was done"
            )

    def later(self, run: Callable[[], Any], handoff: Handoff | None, new_results: bool = False) -> Work:
        """`handoff` has no default, since without a call's own, `wait` would not order the caller's stream."""
        check_not_forked()
        self.check_threads()
        self._check_not_nested()

        def in_background() -> Any:
            self.wire.wait_in_background(True)
            try:
                return self.now(run)
            finally:
                self.wire.wait_in_background(False)

        work = Work([handoff] if handoff else [], new_results)
        if not (self.closing or self._ended):
            if handoff and self._queues_at_once(handoff):
                return work._run_at_once(lambda: self.now(run))
            if not self._worker.start():
                return without_thread(work, lambda: self.now(run))
        job = new_job(work, in_background)
        job[0]._on_done(self._dequeue)  # It must not be sooner, or a later call could be done first.
        # Python changes threads and runs signal handlers only at calls and in loops, so these four lines are atomic.
        if not self.closing and not self._ended:
            self._queued += 1
            self.wire.claims += 1
            self._worker.jobs.put(job)
            return job[0]
        self.check_usable("an async call")
        raise DistcommError("an async call: this group is closed")

    def _queues_at_once(self, handoff: Handoff) -> bool:
        """Whether the caller's own thread puts an async call on the side stream, although it must wait for the ranks.

        A graph captures only what has been queued by its end, and PyTorch's NCCL needs the order of the program.
        """
        if handoff.has_gpu_tensors:
            return self.size == 1 or handoff.captured or beside_torchs_nccl()
        return not handoff.has_inputs and beside_torchs_nccl()  # The other ranks' tensors may be on GPUs.

    def _dequeue(self) -> None:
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
            members.abort_at_exit(f"of {error}")
        with self._state:
            if not self._ended:
                interrupted = DistcommError(f"{call} was interrupted by {cause!r}")
                self._ended = copy.copy(error) if isinstance(error, DistcommError) else interrupted
                self.wire.claims += 1
                self._leave(f"gave up in {self._ended}", error)
        return error

    def is_dropped(self) -> bool:
        """Whether the program can make no more calls on the group, and has none under way."""
        return self.user() is None and not self._queued and self.site.host.post.idle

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
        members.closed(self)
        if self.site.timeline:
            self.site.timeline.flush()

    def _leave(self, reason: str, cause: BaseException | None = None) -> None:
        with self._state:
            if not self.has_left:
                self._silent = self._is_quiet()
                self.presence.leave(reason, cause, last=self._silent)
                self.has_left = True

    def messages_ended(self) -> None:
        """Tells the other ranks if this one has left and now sends no more, so that their receives stop waiting."""
        with self._state:
            if self.has_left and not self._silent and self._is_quiet():
                self._silent = True
                self.presence.fall_silent()
            elif self.has_left and self.before_last_note and self.site.host.post.idle and not self._sends_no_more:
                self._sends_no_more = True  # The last note must wait for the GPU, but receivers need not.
                self.presence.end_messages()

    def _is_quiet(self) -> bool:
        return self.site.host.post.idle and not (self.before_last_note or self.wire.holder)

    def disown(self) -> None:
        """In a forked child, where the locks may be held by threads that do not exist."""
        self.wire.claims += 1
        self.closing, self._queued = True, 0
        self._state, self.wire.holder = threading.RLock(), 0

    def retire(self) -> bool:
        """Frees what a closed group holds, once no rank will send to it again. MPI reuses a freed communicator's
        identity, so a late message could otherwise reach a later group.
        """
        if not self.has_left or self.wire.holder or not self.site.host.post.idle:
            return False
        while self.before_last_note:
            if not self.before_last_note[-1]():
                self.messages_ended()
                return False
            self.before_last_note.pop()
        self.messages_ended()  # If another thread is sending the last note, this waits for it.
        if not (self._silent and self.presence.settled()):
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
