"""Messages under way: a thread waits for its own, takes the steps that need Python, and ends the hopeless ones."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import distcomm._native as _native
from distcomm.errors import CollectiveTimeout, DistcommError, located, raised_by_handler
from distcomm.gpu.handoff import Handoff
from distcomm.p2p.polling import Poll, Waiting
from distcomm.runtime.member import Member
from distcomm.runtime.work import Work, Worker
from distcomm.tensors.trees import Tree
from distcomm.trace import Timeline

WATCH_EVERY = 0.01  # seconds

# Resumed whenever the compiled transfer is not busy, or the pause of a Poll is over. Ends with the result.
Steps = Waiting[Tree]


class MessageCall:
    """Its work ends when its transfers have, with the first one's error or the last one's result."""

    def __init__(
        self, name: str, is_async: bool, new_results: bool, begun: _native.Transfers, timeline: Timeline | None
    ) -> None:
        self._begun = begun  # Dropping it would end the compiled transfers.
        self.name, self.is_async, self._timeline, self._start = name, is_async, timeline, time.time_ns()
        self.handoffs: list[Handoff] = []
        self.work = Work(self.handoffs, new_results)
        self._gpu_transports: dict[_native.Transfer, str] = {}  # of those that have gone between the GPUs
        self.transfers: dict[_native.Transfer, Transfer] = {}  # that have not ended
        self.polls: dict[_native.Transfer, Poll | None] = {}  # what each has yielded last
        self._peers: list[int] = []
        self._errors: dict[int, BaseException] = {}
        self._transports: set[str] = set()
        self._result: Tree = None
        self._nbytes = 0

    def add(self, sends: bool, peer: int, tag: int, compiled: _native.Transfer, steps: Steps) -> None:
        self.transfers[compiled] = Transfer(self, len(self._peers), sends, peer, tag, compiled, steps)
        self._peers.append(peer)

    def skip(self, compiled: _native.Transfer, transport: str) -> None:
        """Its bytes go between the GPUs."""
        compiled.skip()
        self._gpu_transports[compiled] = transport

    def end(self, transfer: "Transfer", result: Tree, error: BaseException | None) -> None:
        self._transports.add(
            self._gpu_transports.get(transfer.compiled) or ("shm" if transfer.compiled.piped else "mpi")
        )
        if error:
            self._errors[transfer.number] = error
        elif transfer.number == len(self._peers) - 1:
            self._result, self._nbytes = result, transfer.compiled.nbytes
        del self.transfers[transfer.compiled]
        if self.transfers:
            return
        if self._timeline:
            end = time.time_ns()
            details = {
                "bytes": self._nbytes,
                "transport": "+".join(sorted(self._transports, reverse=True)),
                "peers": self._peers,
                "waited_us": (end - self._start) // 1000,
            }
            self._timeline.record(self.name, self._start, end, details)
        self.work._finish(self._result, self._errors[min(self._errors)] if self._errors else None)
        del self.work  # an error's traceback keeps this call, and a work must be freed to warn that nobody saw it


class Transfer(NamedTuple):
    call: MessageCall
    number: int
    sends: bool
    peer: int
    tag: int
    compiled: _native.Transfer
    steps: Steps

    @property
    def line(self) -> tuple[bool, int, int]:
        return self.sends, self.peer, self.tag

    @property
    def poll(self) -> Poll | None:
        return self.call.polls.get(self.compiled)

    def step(self) -> None:
        self.compiled.raise_failure()
        self.call.polls[self.compiled] = next(self.steps)


_Transfers = dict[_native.Transfer, Transfer]


class Driver:
    def __init__(self, member: Member) -> None:
        self._member, self._presence, self._post = member, member.presence, member.site.host.post
        self._background: _Transfers = {}  # the first of each line
        self._behind: dict[tuple[bool, int, int], deque[Transfer]] = {}
        self._notes_due = 0.0
        self._lost: set[int] = set()  # Peers that outlasted the timeout. Queued messages do not each wait for it again.
        self._worker, self._serving, self._lock = Worker(), False, threading.Lock()
        member.on_retire.append(self._worker.stop)

    def start_thread(self, call: str) -> None:
        """Unlike a collective, a message cannot do without one: its peer may be waiting for the next call."""
        if not self._worker.start():
            raise DistcommError(
                f"{call}: async_op needs a background thread, which cannot be started; nothing was done"
            )

    def read_notes_now_and_then(self) -> None:
        """A short send never waits, and so would not learn that its peer has left."""
        if (now := time.monotonic()) > self._notes_due:
            self._notes_due = now + WATCH_EVERY
            self._presence.read_notes()

    def now(self, call: MessageCall) -> None:
        try:
            self._drive(dict(call.transfers), lambda: not call.transfers, background=False)
        finally:
            for transfer in call.transfers.values():
                transfer.steps.close()  # One that was interrupted may hold the process's queue lock.

    def later(self, call: MessageCall) -> None:
        with self._lock:
            for transfer in list(call.transfers.values()):
                if transfer.line in self._behind:
                    self._behind[transfer.line].append(transfer)
                else:
                    self._behind[transfer.line], self._background[transfer.compiled] = deque(), transfer
            self._post.wake()
            if not self._serving:
                self._worker.submit(partial(self._drive, self._background, self._rests, background=True))
                self._serving = True

    def _call_next(self, ended: Transfer) -> None:
        with self._lock:
            if behind := self._behind[ended.line]:
                following = behind.popleft()
                self._background[following.compiled] = following
            else:
                del self._behind[ended.line]

    def _rests(self) -> bool:
        with self._lock:
            self._serving = bool(self._background)
            return not self._serving

    def _drive(self, transfers: _Transfers, finished: Callable[[], bool], background: bool) -> None:
        watch_at = time.monotonic() + WATCH_EVERY
        while not finished():
            watch = None
            if time.monotonic() > watch_at:  # notes first, so that whatever a leaver sent before its note is seen below
                self._presence.read_notes()
                watch = partial(self._watch, set(self._presence.left), set(self._presence.send_no_more))
                watch_at = time.monotonic() + WATCH_EVERY
            for compiled in self._wait(list(transfers.values()), 0 if watch else WATCH_EVERY, background):
                if compiled.busy:  # it has stalled, or is stranded
                    watch_at = 0
                else:
                    self._attend(transfers, compiled, Transfer.step)
            if watch:
                watched = list(transfers)
                for compiled in watched:
                    self._attend(transfers, compiled, watch)
                if any(compiled not in transfers for compiled in watched):
                    watch_at = 0  # Those queued behind one that was hopeless probably are too.

    def _wait(self, transfers: list[Transfer], seconds: float, background: bool) -> list[_native.Transfer]:
        """Gives those that need attention."""
        pauses = {transfer.compiled: poll.pause for transfer in transfers if (poll := transfer.poll)}
        others = [transfer.compiled for transfer in transfers if transfer.compiled not in pauses]
        seconds = min([seconds, *pauses.values()])
        if others or not pauses:
            return [*self._post.wait(others, seconds, background), *pauses]
        time.sleep(seconds) if seconds else os.sched_yield()
        return list(pauses)

    def _attend(self, transfers: _Transfers, compiled: _native.Transfer, act: Callable[[Transfer], None]) -> None:
        """Ends the transfer if `act` raises."""
        transfer, result, failure = transfers[compiled], None, None
        try:
            return act(transfer)
        except StopIteration as end:
            result = end.value
        except Exception as error:
            if raised_by_handler(error):
                raise
            failure = self._explain(transfer, error)
        transfer.steps.close()
        self._post.end(compiled)
        self._member.messages_ended()
        del transfers[compiled]
        if transfers is self._background:
            self._call_next(transfer)
        transfer.call.end(transfer, result, failure)

    def _watch(self, left: set[int], silent: set[int], transfer: Transfer) -> None:
        member, peer, compiled = self._member, transfer.peer, transfer.compiled
        if transfer.poll and not transfer.poll.for_peer:
            return
        # A rank that has left still settles the offers that it has begun on.
        gone, waited = peer in (left if transfer.sends and not transfer.poll else silent), self._post.waited(compiled)
        if self._post.stranded(compiled):
            stopped = DistcommError("an earlier message with that rank and tag stopped half-way")
            raise self._presence.departure(peer) if peer in left else stopped
        if waited is None:
            return
        awaits_envelope = not transfer.sends and not compiled.under_way
        in_vain = transfer.sends and peer in silent and compiled.unmoved
        # A message under way may still be completing when its peer's last note arrives.
        if gone and (awaits_envelope or in_vain or waited > 1):
            raise self._presence.departure(peer)
        if member.closing and awaits_envelope:
            raise DistcommError("the group was closed before the message came")
        if waited > (timeout := self._presence.timeout) or peer in self._lost:
            self._lost.add(peer)
            raise CollectiveTimeout(f"rank {peer} did not arrive within the timeout of {timeout:g} s", [peer])

    def _explain(self, transfer: Transfer, error: Exception) -> BaseException:
        if isinstance(error, CollectiveTimeout | _native.MpiFailure):
            return self._member.fail(transfer.call.name, error)
        if isinstance(error, DistcommError):
            return type(error)(f"{transfer.call.name}: {error}")
        return located(error, f"{transfer.call.name} on rank {self._member.rank}")
