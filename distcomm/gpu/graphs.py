"""CUDA graphs that are being captured, and what each needs for as long as it can be replayed."""

import ctypes
import time
from ctypes import c_int, c_uint64, c_void_p
from typing import Any

from distcomm.tensors import driver

_SEMAPHORE_BYTES = 64
_LOOK_EVERY = 0.1  # seconds. A server may have hundreds of graphs.
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1  # flags

_libc = ctypes.CDLL(None)


class Capture:
    """CUDA calls a function once a graph and all its launches are gone. That cannot be Python's, so it is sem_post."""

    def __init__(self, graph: int) -> None:
        self._kept: dict[int, object] = {}
        self.slow_to_free: dict[int, object] = {}
        self.last_call: Any = None  # An event follows the graph's latest collective.
        self._gone = ctypes.create_string_buffer(_SEMAPHORE_BYTES)
        _libc.sem_init(self._gone, 0, 0)
        # At exit, Python would otherwise free the semaphore, perhaps before the graph.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gone))
        owner, sem_post = c_void_p(), ctypes.cast(_libc.sem_post, c_void_p).value
        driver.call("cuUserObjectCreate", owner, self._gone, sem_post, 1, _NO_DESTRUCTOR_SYNC)
        driver.call("cuGraphRetainUserObject", graph, owner.value, 1, _MOVE_REFERENCE)

    def keep(self, *objects: object) -> None:
        self._kept.update((id(each), each) for each in objects)

    def keep_link_parts(self, *objects: object) -> None:
        """Freeing these may wait for the GPU, so it is never done during a capture."""
        self.slow_to_free.update((id(each), each) for each in objects)

    def has_link_part(self, part: object) -> bool:
        return id(part) in self.slow_to_free

    def has_ended(self) -> bool:
        """This is true only once."""
        return not _libc.sem_trywait(self._gone)

    def release(self) -> None:
        self._kept, self.slow_to_free = {}, {}
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._gone))


_captures: dict[int, Capture] = {}
_to_free: list[object] = []
_look_after = 0.0


def is_capturing(stream: int) -> bool:
    if stream <= driver.LEGACY_STREAM:  # That cannot be captured.
        return False
    status = c_int()
    driver.call("cuStreamIsCapturing", stream, status)
    return bool(status.value)


def capture_of(stream: int) -> Capture | None:
    if not is_capturing(stream):
        return None
    status, number, graph = c_int(), c_uint64(), c_void_p()
    driver.call("cuStreamGetCaptureInfo_v2", stream, status, number, graph, 0, 0)
    if not graph.value:
        raise ValueError("an earlier error has spoilt the capture of this CUDA graph")
    if number.value not in _captures:
        _forget_ended()
        _captures[number.value] = Capture(graph.value)
    return _captures[number.value]


def _forget_ended() -> None:
    for number, capture in list(_captures.items()):
        if capture.has_ended():
            del _captures[number]
            _to_free.append(capture.slow_to_free)
            capture.release()


def release_ended() -> None:
    """Frees what graphs that are gone had needed. No capture may be under way."""
    global _look_after
    if (_captures or _to_free) and (now := time.monotonic()) > _look_after:
        _look_after = now + _LOOK_EVERY
        _forget_ended()
        _to_free.clear()
