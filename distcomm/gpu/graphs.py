"""CUDA graphs that are being captured, and what each needs for as long as it can be replayed."""

import ctypes
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from distcomm.gpu import driver

LEGACY_STREAM = 1  # This handle and 0 both mean the default stream, which cannot be captured.
_SEMAPHORE_BYTES = 64
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1  # flags

_libc = ctypes.CDLL(None)


class Capture:
    """CUDA calls a function once a graph and all its launches are gone. That cannot be Python's, so it is sem_post."""

    def __init__(self, graph: c_void_p) -> None:
        self._kept: dict[int, object] = {}
        self.last_call: Any = None  # An event follows the graph's latest collective.
        self._gone = ctypes.create_string_buffer(_SEMAPHORE_BYTES)
        _libc.sem_init(self._gone, 0, 0)
        # At exit, Python would otherwise free the semaphore, perhaps before the graph.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gone))
        owner = c_void_p()
        driver.call("cuUserObjectCreate", byref(owner), self._gone, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC)
        driver.call("cuGraphRetainUserObject", graph, owner, 1, _MOVE_REFERENCE)

    def keep(self, *objects: object) -> None:
        self._kept.update((id(each), each) for each in objects)

    def keeps(self, thing: object) -> bool:
        return id(thing) in self._kept

    def has_ended(self) -> bool:
        """This is true only once."""
        return not _libc.sem_trywait(self._gone)

    def release(self) -> None:
        self._kept.clear()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._gone))


_captures: dict[int, Capture] = {}


def is_capturing(stream: int) -> bool:
    if stream <= LEGACY_STREAM:
        return False
    status = c_int()
    driver.call("cuStreamIsCapturing", stream, byref(status))
    return bool(status.value)


def capture_of(stream: int) -> Capture | None:
    if not is_capturing(stream):
        return None
    status, number, graph = c_int(), c_uint64(), c_void_p()
    driver.call("cuStreamGetCaptureInfo_v2", stream, byref(status), byref(number), byref(graph), None, None)
    if not graph:
        raise ValueError("an earlier error has spoilt the capture of this CUDA graph")
    if number.value not in _captures:
        _captures[number.value] = Capture(graph)
    return _captures[number.value]


def release_ended() -> None:
    """Frees what graphs that are gone had needed. That may wait for the GPU, so no capture may be under way."""
    for number, capture in list(_captures.items()):
        if capture.has_ended():
            _captures.pop(number).release()
