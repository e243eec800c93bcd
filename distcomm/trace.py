"""The timeline of a job's calls, in Chrome's trace format, which Perfetto opens."""

import fcntl
import json
import os
import threading
from pathlib import Path
from typing import Any

from distcomm.errors import warn

_FLUSH_AT = 10_000  # events
_END = b"\n]\n"

_timelines: dict[str, "Timeline"] = {}


class Timeline:
    """One rank's events. All ranks append to one file, which is valid JSON after each append."""

    def __init__(self, path: Path, world_rank: int) -> None:
        self._path = path
        self._rank = world_rank
        self._lock = threading.Lock()
        self._has_failed = False
        self._events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": world_rank, "args": {"name": f"rank {world_rank}"}}
        ]

    def record(self, name: str, start_ns: int, end_ns: int, details: dict[str, Any]) -> None:
        times = {"ts": start_ns // 1000, "dur": (end_ns - start_ns) // 1000}
        event = {"ph": "X", "name": name, "pid": self._rank, "tid": threading.get_native_id(), **times, "args": details}
        with self._lock:
            self._events.append(event)
        if len(self._events) >= _FLUSH_AT:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            events, self._events = self._events, []
            try:
                if events:
                    self._append(",\n".join(map(json.dumps, events)).encode())
            except (OSError, MemoryError) as error:
                if not self._has_failed:
                    self._has_failed = True
                    warn(f"events are missing from the trace, since {self._path} cannot be written: {error!r}")

    def _append(self, text: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            start = file.seek(max(0, size - len(_END)))
            rest = memoryview((b",\n" if size else b"[\n") + text + _END)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:  # The disk is full, say. The earlier events stay readable.
                file.truncate(size)
                os.pwrite(file.fileno(), _END[:size], start)
                raise


def check_folder(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ValueError(f"bad setting trace={folder!r}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise ValueError(f"bad setting trace={folder!r}: the folder is not writable")


def timeline(folder: str, job: str, world_rank: int) -> Timeline:
    """Every group of a process that traces into `folder` shares the timeline of the first."""
    return _timelines.setdefault(folder, Timeline(Path(folder, f"trace-{job}.json"), world_rank))


def flush_timelines() -> None:
    for each in _timelines.values():
        each.flush()
