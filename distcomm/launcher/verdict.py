"""When a job must be ended, with which exit code, and why, going by its ranks' statuses and the signals passed on."""

import math
import signal
from dataclasses import dataclass

from distcomm.launcher.messages import Status
from distcomm.launcher.signals import STOPPING, TERMINATING

GRACE_SECONDS = 3  # for the other ranks to finish their own report, once a failing rank has finished
_EXIT_SECONDS = 8  # for a failing rank to finish, since its threads or exit handlers may wait for the others
_INTERRUPT_SECONDS = 5  # Ranks blocked inside MPI never run Python's handler, and Ctrl-C must take under ten seconds.
_WARNING_SECONDS = 600  # A job may carry on after a warning, so a failure long after one has nothing to do with it.


@dataclass(frozen=True)
class Failure:
    cause: str
    noticed_at: float


class Verdict:
    """Times are in seconds, on any one clock."""

    def __init__(self, ranks: int) -> None:
        self._statuses = [Status(rank) for rank in range(ranks)]
        self._failures: dict[int, Failure] = {}  # by rank, in the order in which they came
        self._finished_at: dict[int, float] = {}
        self._signalled_at: dict[int, float] = {}
        self._asked_at = -math.inf
        self._killed_by = 0

    def note_signal(self, number: int, now: float) -> None:
        insistent = (signal.SIGTERM, signal.SIGINT)
        if number in insistent and any(earlier in self._signalled_at for earlier in insistent):
            self._killed_by = self._killed_by or number
        if number in STOPPING:
            self._signalled_at.setdefault(number, now)
            self._asked_at = now

    def note_statuses(self, statuses: list[Status], now: float) -> None:
        for status in statuses:
            newly_asked = status.asked_to_stop and not self._statuses[status.rank].asked_to_stop
            self._statuses[status.rank] = status
            if newly_asked and all(each.asked_to_stop for each in self._statuses):
                self._asked_at = now  # Slurm can signal the ranks and leave the launching process out.
            if status.finished or status.waits:
                self._finished_at.setdefault(status.rank, now)
            else:
                self._finished_at.pop(status.rank, None)
        mpi_is_used = any(status.started_mpi for status in self._statuses)
        for status in (*statuses, *self._statuses):
            if status.rank not in self._failures and (cause := _fault(status, mpi_is_used)):
                self._failures[status.rank] = Failure(f"rank {status.rank} {cause}", now)

    @property
    def all_exited(self) -> bool:
        return all(status.exited for status in self._statuses)

    @property
    def insisted(self) -> bool:
        return bool(self._killed_by)

    @property
    def interrupted(self) -> bool:
        """Whether the user wants the job to end now, whatever is lost."""
        return self.insisted or signal.SIGINT in self._signalled_at

    def deadline(self) -> float:
        """When the job must be ended, as things stand."""
        if self._killed_by or self.all_exited:
            return -math.inf
        deadlines = [self._signalled_at.get(signal.SIGINT, math.inf) + _INTERRUPT_SECONDS]
        if self._failures and len(self._finished_at) == len(self._statuses):
            deadlines.append(max(self._finished_at.values()) + GRACE_SECONDS)
        for rank, failure in self._failures.items():
            if self._stopped_on_request(rank):
                unlimited = self._terminating and not self._statuses[rank].raised
                deadlines.append(math.inf if unlimited else self._asked_at + _WARNING_SECONDS + GRACE_SECONDS)
                continue
            deadlines.append(max(self._finished_at.get(rank, math.inf), failure.noticed_at) + GRACE_SECONDS)
            if len(self._failures) < len(self._statuses):
                deadlines.append(failure.noticed_at + _EXIT_SECONDS)
        return min(deadlines)

    def code(self) -> int | None:
        """None if no rank has failed, as far as is known here."""
        if self.interrupted:
            return 128 + (self._killed_by or signal.SIGINT)
        return self._code_of(self._first()) if self._failures else None

    def explanation(self) -> str:
        """Empty where the program has had its say, or the user knows."""
        if not self.code() or not self._failures or self._terminating:
            return ""
        if self.all_exited and all(self._statuses[rank].code > 0 for rank in self._failures):
            return ""
        return self._failures[self._first()].cause

    @property
    def _terminating(self) -> bool:
        return not TERMINATING.isdisjoint(self._signalled_at)

    def _stopped_on_request(self, rank: int) -> bool:
        """Whether this rank went because the job was asked to stop, so that the others may still be saving."""
        status = self._statuses[rank]
        if status.code < 0 and -status.code not in STOPPING:  # It has crashed.
            return False
        warned = self._failures[rank].noticed_at < self._asked_at + _WARNING_SECONDS
        return self._terminating or (warned and not status.raised)

    def _code_of(self, rank: int) -> int:
        status = self._statuses[rank]
        if status.code:
            return shell_code(status.code)
        # A signal handler may well end with os._exit(0), and then the job has done as it was asked.
        return 0 if status.deserted and self._stopped_on_request(rank) else 1

    def _first(self) -> int:
        """The rank that failed first. A code that a rank chose comes before a signal that another did not handle."""

        def order(rank: int) -> tuple[bool, bool, bool]:
            status = self._statuses[rank]
            unhandled = self._stopped_on_request(rank) and (status.code < 0 or status.raised)
            return not self._code_of(rank), status.follows_a_peer, unhandled

        return min(self._failures, key=order)


def shell_code(code: int) -> int:
    """A process's return code as a shell gives it: 128 plus the number of the signal that killed it."""
    return code if code >= 0 else 128 - code


def _fault(status: Status, mpi_is_used: bool) -> str:
    if status.code < 0:
        return f"was killed by signal {-status.code} ({signal.strsignal(-status.code)})"
    if status.code:
        return "raised an exception" if status.raised else f"exited with code {status.code}"
    if status.deserted:
        return "exited with code 0 without finalising MPI, as os._exit does"
    if status.exited and mpi_is_used and not status.started_mpi:
        return "exited with code 0 before starting MPI, while other ranks wait for it there"
    return ""
