"""The groups that this process is a member of, from when each opens until its memory can be freed."""

import os
import threading
from contextlib import suppress
from typing import NoReturn, Protocol

from distcomm.errors import print_error
from distcomm.launcher import let_output_leave
from distcomm.trace import flush_timelines


class Member(Protocol):
    def close(self, reason: str = ...) -> None: ...
    def disown(self) -> None: ...
    def is_dropped(self) -> bool: ...
    def retire(self) -> bool: ...


_lock = threading.RLock()
_open: list[Member] = []
_closed: list[Member] = []  # until the other ranks have closed them too
abort_reasons: list[str] = []


def opened(member: Member) -> None:
    with _lock:
        _open.append(member)


def closed(member: Member) -> None:
    with _lock:
        _open.remove(member)
        _closed.append(member)
    sweep()


def open_members() -> list[Member]:
    return list(_open)


def close_dropped() -> None:
    """Called before a new group is made, since MPI has only so many communicators."""
    for member in open_members():
        if member.is_dropped():
            member.close("dropped the group")
    sweep()


def sweep() -> bool:
    """Frees the closed groups that all their ranks have left, and says whether that is all of them."""
    with _lock:
        _closed[:] = [member for member in _closed if not member.retire()]
        return not _closed


def abort_at_exit(reason: str) -> None:
    """A rank is lost, and MPI_Finalize would wait for it for ever: leaving the process now ends the job."""
    abort_reasons.append(reason)


def end_job(reason: str) -> NoReturn:
    """Ends this process at once, from any thread, and so the job. Exit handlers could wait for a GPU that is stuck."""
    try:
        print_error(f"distcomm: ending the job, because {reason}")
        with suppress(Exception):
            flush_timelines()
        let_output_leave()
    finally:
        os._exit(1)
