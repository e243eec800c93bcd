"""Waiting until mpiexec has read what a rank has printed."""

import contextlib
import fcntl
import os
import stat
import sys
import termios
import time

_READ_SECONDS = 3  # how long the launcher may take to read a failing rank's output
_FORWARD_SECONDS = 0.2  # for it to pass that on, which cannot be seen from here


def let_output_leave() -> None:
    """Call before an abort, on which MPICH's launcher drops whatever output it has not yet read."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    with contextlib.suppress(KeyboardInterrupt):
        wait_until_read(1, 2)
        time.sleep(_FORWARD_SECONDS)


def wait_until_read(*fds: int) -> None:
    deadline = time.monotonic() + _READ_SECONDS
    while any(map(_has_unread, fds)) and time.monotonic() < deadline:
        time.sleep(0.001)


def _has_unread(fd: int) -> bool:
    try:
        return stat.S_ISFIFO(os.fstat(fd).st_mode) and any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))
    except OSError:  # the program has closed it
        return False
