"""The process's side of things: exit, uncaught exceptions and fork."""

import atexit
import contextlib
import io
import os
import sys
import threading
import time
from functools import cache
from types import TracebackType
from typing import Any, NoReturn, Protocol

from distcomm import _native
from distcomm.group import work
from distcomm.launcher import let_output_leave, load_mpi
from distcomm.trace import flush_timelines


class Member(Protocol):
    def close(self, reason: str = ...) -> None: ...
    def disown(self) -> None: ...
    def retire(self) -> bool: ...


_lock = threading.RLock()
_open: list[Member] = []
_closed: list[Member] = []  # until the other ranks have closed them too
_doom: list[str] = []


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


def sweep() -> None:
    with _lock:
        _closed[:] = [member for member in _closed if not member.retire()]


def doom(reason: str) -> None:
    """A rank is lost, and MPI_Finalize would wait for it for ever: leaving the process now ends the job."""
    _doom.append(reason)


def abort(code: int) -> None:
    with contextlib.suppress(Exception):
        flush_timelines()
    let_output_leave()
    load_mpi().COMM_WORLD.Abort(code)


def _has_peers() -> bool:
    mpi = load_mpi()
    return not work.forked and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1


def _leave(*_: Any) -> None:
    if work.forked or load_mpi().Is_finalized():
        return
    try:
        for member in open_members():
            member.close("exited")
        while _closed and not _doom:
            time.sleep(0.001)
            sweep()
    except KeyboardInterrupt:
        abort(130)
    flush_timelines()
    if _doom:
        print(f"distcomm: ending the job, because {_doom[0]}", file=sys.stderr)
        abort(1)


def _in_child() -> None:
    work.forked = True
    for member in _open:
        member.disown()
    # mpi4py would finalise MPI at this child's exit too, in the rank's name, so the child stops just short of that.
    # Python tells no hook its exit code, hence the stand-in for sys.exit.
    asked: list[Any] = [0]

    def remember_and_exit(code: Any = None, /) -> NoReturn:
        asked.append(code or 0)
        raise SystemExit(code)

    def stop_short() -> None:
        code = 1 if hasattr(sys, "last_value") or not isinstance(asked[-1], int) else asked[-1]
        _native.skip_exit_functions(code & 0xFF)

    sys.exit = remember_and_exit
    atexit.register(stop_short)


@cache
def install_hooks() -> None:
    mpi, show = load_mpi(), sys.excepthook

    def show_and_abort(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            show(kind, error, traceback)
        finally:
            if _has_peers() and not hasattr(sys, "ps1"):
                if isinstance(sys.stderr, io.StringIO):  # torch.distributed's hook means to print it after this one
                    print(sys.stderr.getvalue(), end="", file=sys.__stderr__, flush=True)
                abort(130 if issubclass(kind, KeyboardInterrupt) else 1)

    sys.excepthook = show_and_abort
    atexit.register(_leave)
    os.register_at_fork(after_in_child=_in_child)
    # MPI deletes this attribute first thing in a Finalize that the program calls itself.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=_leave), True)
