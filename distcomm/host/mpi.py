"""A group's own communicator, with waits that poll so that they can always be ended."""

import ctypes
import itertools
import os
import time
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import distcomm._native as _native
from distcomm.launcher import load_mpi

# Lower tags are the compiled wire's, for headers and chunks.
NOTE_TAG, GPU_TAG, FIRST_USER_TAG = range(_native.WIRE_TAGS, _native.WIRE_TAGS + 3)

_SLEEP_AFTER, _DOZE_AFTER, _WATCH_EVERY = 5e-3, 0.2, 10e-3  # seconds, as in native/wire/waiter.h

Watch = Callable[[int, float], None]  # gets a wait's number and its length so far; raises to end it
_wait_numbers = itertools.count(-1, -1)  # the compiled wire's are positive

_abandoned: list[object] = []  # MPI cannot cancel a collective, so its buffers stay for good.


def poll(ready: Callable[[], object], watch: Watch) -> float:
    """Returns the seconds waited."""
    if ready():
        return 0.0
    number, start, watch_at = next(_wait_numbers), time.monotonic(), _WATCH_EVERY
    while not ready():
        waited = time.monotonic() - start
        if waited > watch_at:
            watch(number, waited)
            watch_at = waited + _WATCH_EVERY
        if waited < _SLEEP_AFTER:
            os.sched_yield()
        else:
            time.sleep(20e-6 if waited < _DOZE_AFTER else 500e-6)
    return time.monotonic() - start


class MpiApi(NamedTuple):
    """What native/wire/messages.h calls MPI through."""

    isend: int
    issend: int
    irecv: int
    test: int
    iprobe: int
    cancel: int
    request_free: int
    comm: int
    byte: int
    pointer_handles: bool


@cache
def library() -> ctypes.CDLL:
    """Symbols looked up in mpi4py's extension are found in the very MPI library that it uses."""
    return ctypes.CDLL(load_mpi().__file__)


def is_cuda_aware(chosen: bool) -> bool:
    """Never guessed: a GPU pointer crashes an MPI that is not.

    Before version 5, Open MPI only says how it was built, and not whether the transport in use takes GPU pointers. That
    is enough only if the user has `chosen` to rely on it.
    """
    vendor, version = load_mpi().get_vendor()
    if vendor == "Open MPI" and version < (5,) and not chosen:
        return False
    query = getattr(library(), "MPIX_Query_cuda_support", None)
    return bool(query and query())


class Channel:
    def __init__(self, comm: Any, watch: Watch) -> None:
        self.mpi: Any = load_mpi()
        self.comm = comm
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self.watch = watch
        self.waited = 0.0
        self.unfinished: list[Any] = []  # MPI may still use these tensors, of calls that were given up.

    def api(self) -> MpiApi:
        names = ("Isend", "Issend", "Irecv", "Test", "Iprobe", "Cancel", "Request_free")
        functions = [ctypes.cast(getattr(library(), f"MPI_{name}"), ctypes.c_void_p).value or 0 for name in names]
        pointer_handles = self.mpi._sizeof(self.mpi.Comm) == ctypes.sizeof(ctypes.c_void_p)
        return MpiApi(*functions, self.comm.handle, self.mpi.BYTE.handle, pointer_handles)  # type: ignore[call-arg, arg-type]

    def memory(self, address: int, nbytes: int) -> Any:
        return self.mpi.buffer.fromaddress(address, nbytes)

    def until(self, ready: Callable[[], object]) -> None:
        self.waited += poll(ready, self.watch)

    def wait(self, post: Callable[[], Sequence[Any]], *buffers: object) -> None:
        """`post` starts requests on those buffers. They are kept if an exception comes at any point after that."""
        requests: Sequence[Any] = ()
        try:
            requests = post()
            self.until(lambda: self.mpi.Request.Testall(requests))
        except BaseException:
            _abandoned.append((requests, buffers))
            raise

    def all_gather(self, own: bytes) -> list[bytes]:
        length, lengths, byte = array("q", [len(own)]), array("q", [0] * self.size), self.mpi.BYTE
        self.wait(lambda: [self.comm.Iallgather(length, lengths)], length, lengths)
        room = bytearray(sum(lengths))
        self.wait(lambda: [self.comm.Iallgatherv([own, byte], [room, list(lengths), byte])], own, room)
        return [bytes(room[start:end]) for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
