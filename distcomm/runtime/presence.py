"""Who is still there. Small notes over MPI, read only by a rank that has been waiting for a while.

A rank that leaves says so, with the number of calls that it finished. A rank whose wait nears a deadline asks who else
is waiting; those that do not answer are the missing ones.
"""

import json
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from distcomm.errors import CollectiveTimeout, PeerError, name_ranks
from distcomm.host.mpi import NOTE_TAG, Channel

WARN_AFTER = 60.0
ANSWER_TIME = 1.0  # seconds that ranks get to answer, at most


def _callers_level() -> int:
    """The stack level at which a warning shows the program's own line, and so which call it is about."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(modules, 1) if not name.startswith("distcomm.")), 1)


class Presence:
    def __init__(self, comm: Any, timeout: float) -> None:
        self.channel = Channel(comm, self.watch)
        self.timeout = timeout
        # How many calls; the wire counts them once there is one. Start-up is call 0, which any leaver has finished.
        self.finished: Callable[[], int] = lambda: -1
        self.left: dict[int, dict[str, Any]] = {}  # ranks that make no more calls and take no more messages
        self.send_no_more: set[int] = set()  # those of them whose own messages have ended
        self.silent: set[int] = set()  # those that will not even send a note
        self._others = [rank for rank in range(self.channel.size) if rank != self.channel.rank]
        self._lock = threading.RLock()
        self._pending: list[Any] = []  # requests
        self._unread: list[tuple[int, bytearray]] = []
        self._questions: dict[int, int] = {}  # by who asked
        self._posted: dict[tuple[int, object], list[Any]] = {}  # by sender and subject
        self._wait = self._question = 0
        self._deadlines: list[float] = []
        self._answered: dict[int, int] | None = None  # the number of the call that each of those ranks waits in

    def _tell(self, ranks: Iterable[int], **note: Any) -> None:
        text = json.dumps(note).encode()
        with self._lock:
            self._pending += [self.channel.comm.Isend(text, rank, NOTE_TAG) for rank in ranks]

    def post(self, rank: int, subject: str | int, value: Any) -> None:
        """Sends a JSON value, which that rank can collect once it has read its notes."""
        self._tell([rank], subject=subject, value=value)

    def collect(self, rank: int, subject: str | int) -> list[Any]:
        """Takes the oldest value that the rank has posted on the subject. The list is empty if there is none."""
        with self._lock:
            values = self._posted.pop((rank, subject), [])
            if values[1:]:
                self._posted[rank, subject] = values[1:]
            return values[:1]

    def senders_of(self, subject: str) -> list[int]:
        with self._lock:
            return [rank for rank, about in self._posted if about == subject]

    def read_notes(self, discard_others: bool = False) -> None:
        channel, status = self.channel, self.channel.mpi.Status()
        with self._lock:
            while channel.comm.Iprobe(tag=NOTE_TAG, status=status):
                # Its place is made first, so that an exception from a signal handler cannot lose the note.
                self._unread.append((status.source, text := bytearray(status.Get_count())))
                channel.comm.Recv(text, status.source, NOTE_TAG)
            while self._unread:
                rank, text = self._unread[0]
                if any(text):
                    self._take(rank, json.loads(text))
                del self._unread[0]
            while discard_others and channel.comm.Iprobe(status=status) and status.tag != NOTE_TAG:
                self._pending.append(channel.comm.Irecv(bytearray(status.Get_count()), status.source, status.tag))
            self._pending = [request for request in self._pending if not request.Test()]

    def _take(self, rank: int, note: dict[str, Any]) -> None:
        if "subject" in note:
            self._posted.setdefault((rank, note["subject"]), []).append(note["value"])
        if "question" in note:
            self._questions[rank] = note["question"]
        if note.get("answer") == self._question and self._answered is not None:
            self._answered[rank] = note["call"]
        if "finished" in note:
            self.left[rank] = note
        if note.get("last") or note.get("no_more_messages"):
            self.send_no_more.add(rank)
        if note.get("last"):
            self.silent.add(rank)

    def watch(self, wait: int, seconds: float) -> None:
        """Ends a collective's wait if it cannot succeed."""
        self.read_notes()
        while self._questions:
            rank, question = self._questions.popitem()
            self._tell([rank], answer=question, call=self.finished() + 1)
        self._check_leavers()
        if wait != self._wait:
            self._wait, self._answered = wait, None
            self._deadlines = [WARN_AFTER, self.timeout] if self.timeout > WARN_AFTER + ANSWER_TIME else [self.timeout]
        deadline = self._deadlines[0]
        if self._answered is None:
            if seconds > deadline - min(ANSWER_TIME, deadline / 2):
                self._question, self._answered = self._question + 1, {}
                self._tell(self._others, question=self._question)
        elif seconds > deadline:
            missing = [rank for rank in self._others if rank not in self._answered]
            found = f"{name_ranks(missing)} did not arrive" if missing else self._out_of_step(self._answered)
            self._answered = None
            if self._deadlines.pop(0) == self.timeout:
                raise CollectiveTimeout(f"{found} within the timeout of {self.timeout:g} s", missing)
            waiting = f"rank {self.channel.rank} is still waiting in call #{self.finished() + 1}"
            warnings.warn(f"distcomm: {waiting}: {found} within {deadline:g} s", RuntimeWarning, _callers_level())

    def _out_of_step(self, calls: dict[int, int]) -> str:
        """All ranks have answered, so the network works, and they must be waiting for different things."""
        own = self.finished() + 1
        other = next((rank for rank, call in calls.items() if call != own), None)
        where = "the others at other points of it" if other is None else f"rank {other} in call #{calls[other]}"
        return f"the ranks are out of step: all wait, this one in call #{own}, {where}, and none went on"

    def _check_leavers(self) -> None:
        with self._lock:
            gone = {rank: note for rank, note in self.left.items() if note["finished"] <= self.finished()}
        for rank, note in gone.items():
            if note["missing"] is not None and self.channel.rank not in note["missing"]:
                raise CollectiveTimeout(f"rank {rank} {note['reason']}", note["missing"])
        if gone:
            raise self.departure(min(gone, key=lambda rank: (gone[rank]["knock_on"], rank)))

    def departure(self, rank: int) -> PeerError:
        return PeerError(f"rank {rank} {self.left[rank]['reason']}")

    def leave(self, reason: str, cause: BaseException | None, last: bool) -> None:
        missing = cause.missing if isinstance(cause, CollectiveTimeout) else None
        knock_on = isinstance(cause, PeerError)
        self._tell(
            self._others, finished=self.finished(), reason=reason[:500], missing=missing, knock_on=knock_on, last=last
        )

    def end_messages(self) -> None:
        self._tell(self._others, no_more_messages=True)

    def fall_silent(self) -> None:
        self._tell(self._others, last=True)

    def settled(self) -> bool:
        """After this rank's last note: whether nothing more will arrive, so that the communicator can be freed."""
        self.read_notes(discard_others=True)
        return len(self.silent) == len(self._others) and not self._pending
