"""Passing mpiexec's standard error on, less the statuses that keepers on other hosts have written into it."""

import contextlib
import os
import re
import select
import threading
import time
from collections.abc import Callable

_HOLD_SECONDS = 0.1  # An unfinished line may be the start of a status, but also a progress bar or a prompt.
_TAG = re.compile(rb"\[[^]]*\](<stderr>:)? ?")  # what --tag-output puts before a line


def relay(source: int, marker: bytes, report: Callable[[bytes], None], done: threading.Event) -> None:
    """Returns at the end of the input, or once it is empty and `done` is set, since ssh may keep the pipe open."""
    poll = select.poll()
    poll.register(source, select.POLLIN)
    held, since = b"", 0.0
    while True:
        last_round = done.is_set()
        if poll.poll(1000 * _HOLD_SECONDS):
            if not (data := os.read(source, 1 << 16)):
                break
            if not held or b"\n" in data:
                since = time.monotonic()
            *lines, held = (held + data).split(b"\n")
            _write(b"".join(_sift(line, marker, report) for line in lines))
        elif last_round:
            break
        if time.monotonic() - since >= _HOLD_SECONDS and marker not in held:
            _write(held)
            held = b""
    _write(held)


def _sift(line: bytes, marker: bytes, report: Callable[[bytes], None]) -> bytes:
    text, found, status = line.partition(marker)
    if not found:
        return line + b"\n"
    report(status)
    return b"" if _TAG.fullmatch(text) else text


def _write(data: bytes) -> None:
    with contextlib.suppress(OSError):  # Statuses must get through even if nobody reads the output any more.
        while data:
            select.select([], [2], [])  # Another program may have made the shared descriptor non-blocking.
            data = data[os.write(2, data) :]
