"""The process's side of things: exit, uncaught exceptions and fork."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import time
from functools import cache, wraps
from types import TracebackType
from typing import Any

import distcomm._native as _native
from distcomm.errors import PeerError, print_error
from distcomm.group import exit_code
from distcomm.group.exits import Exits
from distcomm.launcher import asked_to_stop, let_output_leave, load_mpi, waiting_at_exit
from distcomm.runtime import members, work
from distcomm.settings import Settings
from distcomm.trace import flush_timelines

# When all ranks fail alike, one of them may still have a report to print. It gets this many seconds.
_FAILURE_GRACE = 3

_has_left = False
exits: Exits | None = None  # made with the first group of the whole job


def abort(code: int) -> None:
    with contextlib.suppress(Exception):
        flush_timelines()
    let_output_leave()
    # If another rank has failed already, this one's error is probably a consequence.
    load_mpi().COMM_WORLD.Abort((exits and exits.announced_failure()) or code)


def _has_peers() -> bool:
    mpi = load_mpi()
    return not work.forked and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1


def _await_the_others(code: int) -> None:
    """A rank that has failed ends the job, unless the others exit soon too."""
    patience: float = _FAILURE_GRACE
    if code == 128 + signal.SIGTERM or asked_to_stop():  # The others may be saving their state.
        patience = exits.timeout if exits else Settings.timeout
    deadline = time.monotonic() + patience
    while not members.abort_reasons and not (members.sweep() and exits and exits.all_arrived()):
        if time.monotonic() > deadline:
            members.abort_at_exit(f"rank {load_mpi().COMM_WORLD.Get_rank()} has exited with code {code}")
        time.sleep(0.001)


@waiting_at_exit()
def _leave() -> None:
    global _has_left
    if work.forked or _has_left or load_mpi().Is_finalized():
        return
    _has_left, code = True, exit_code.exit_code()
    try:
        if exits:
            exits.arrive(code)
        for member in members.open_members():
            member.close(f"exited with code {code}" if code else "exited")
        if code and _has_peers():
            _await_the_others(code)
        while not members.abort_reasons and not members.sweep():
            time.sleep(0.001)
    except KeyboardInterrupt:
        abort(130)
    flush_timelines()
    if members.abort_reasons:
        print_error(f"distcomm: ending the job, because {members.abort_reasons[0]}")
        abort(code or 1)


@waiting_at_exit()
def _before_finalize(*_: Any) -> None:
    _leave()
    if exits:
        exits.finish()


def _watch_finalize(mpi: Any) -> None:
    """MPICH stops using its locks as MPI_Finalize begins, so distcomm's threads must be out of MPI before then."""
    finalize = mpi.Finalize
    # Any module may have imported the function already, under any name.
    namespaces = [found for found in gc.get_referrers(finalize) if type(found) is dict and "__name__" in found]

    @wraps(finalize)
    def leave_and_finalize() -> None:
        _before_finalize()
        finalize()

    mpi.Finalize = leave_and_finalize
    for namespace in namespaces:
        namespace.update({name: leave_and_finalize for name, value in list(namespace.items()) if value is finalize})
    # Compiled code can call MPI_Finalize too. It begins by deleting this attribute, which is the earliest notice left.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=_before_finalize), True)


def _await_the_cause() -> None:
    """After a PeerError, the other rank may still be on its way to an exit code, which should be the job's."""
    deadline = time.monotonic() + _FAILURE_GRACE
    with contextlib.suppress(KeyboardInterrupt):
        while exits and not exits.announced_failure() and time.monotonic() < deadline:
            time.sleep(0.01)


def _in_child() -> None:
    work.forked = True
    for member in members.open_members():
        member.disown()
    # mpi4py would finalise MPI at this child's exit too, in the rank's name, so the child stops just short of that.
    atexit.register(lambda: _native.skip_exit_functions(exit_code.exit_code()))


@cache
def install_hooks() -> None:
    mpi, show = load_mpi(), sys.excepthook

    def show_and_abort(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            show(kind, error, traceback)
        finally:
            # In a job that has been asked to stop the others may be saving, and `distcomm run` decides when it ends.
            if _has_peers() and not hasattr(sys, "ps1") and not asked_to_stop():
                if isinstance(sys.stderr, io.StringIO):  # torch.distributed's hook means to print it after this one
                    print(sys.stderr.getvalue(), end="", file=sys.__stderr__, flush=True)
                if isinstance(error, PeerError):
                    _await_the_cause()
                abort(130 if issubclass(kind, KeyboardInterrupt) else 1)

    sys.excepthook = show_and_abort
    exit_code.watch()
    atexit.register(_leave)
    os.register_at_fork(after_in_child=_in_child)
    _watch_finalize(mpi)
