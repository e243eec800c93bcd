"""A group's own communicator, with waits that poll so that they can always be ended."""

import ctypes
import itertools
import os
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from distcomm import _native
from distcomm.launcher import load_mpi

# Lower tags are the compiled wire's, for headers and chunks.
NOTE_TAG, GPU_TAG, FIRST_USER_TAG = range(_native.WIRE_TAGS, _native.WIRE_TAGS + 3)

_SLEEP_AFTER, _DOZE_AFTER, _WATCH_EVERY = 5e-3, 0.2, 10e-3  # seconds, as in native/waiter.h

Watch = Callable[[int, float], None]  # gets a wait's number and its length so far; raises to end it
_wait_numbers = itertools.count(-1, -1)  # the compiled wire's are positive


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
    """What native/messages.h calls MPI through."""

    isend: int
    issend: int
    irecv: int
    test: int
    iprobe: int
    cancel: int
    request_free: int
    comm: int
    byte: int
    any_tag: int
    pointer_handles: bool


@cache
def library() -> ctypes.CDLL:
    """Symbols looked up in mpi4py's extension are found in the very MPI library that it uses."""
    return ctypes.CDLL(load_mpi().__file__)


def is_cuda_aware() -> bool:
    """Never guessed: a GPU pointer crashes an MPI that is not."""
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
        self.unfinished: list[Any] = []  # requests that were given up on: MPI may still use their buffers

    def api(self) -> MpiApi:
        names = ("Isend", "Issend", "Irecv", "Test", "Iprobe", "Cancel", "Request_free")
        functions = [ctypes.cast(getattr(library(), f"MPI_{name}"), ctypes.c_void_p).value or 0 for name in names]
        pointer_handles = self.mpi._sizeof(self.mpi.Comm) == ctypes.sizeof(ctypes.c_void_p)
        return MpiApi(*functions, self.comm.handle, self.mpi.BYTE.handle, self.mpi.ANY_TAG, pointer_handles)  # type: ignore[call-arg, arg-type]

    def memory(self, address: int, nbytes: int) -> Any:
        return self.mpi.buffer.fromaddress(address, nbytes)

    def until(self, ready: Callable[[], object]) -> None:
        self.waited += poll(ready, self.watch)

    def wait(self, requests: Sequence[Any], *buffers: object) -> None:
        try:
            self.until(lambda: self.mpi.Request.Testall(requests))
        except BaseException:
            self.unfinished.append((requests, buffers))
            raise

    def all_gather_fixed(self, own: bytes) -> list[bytes]:
        gathered = bytearray(len(own) * self.size)
        self.wait([self.comm.Iallgather(own, gathered)], own, gathered)
        return [bytes(gathered[at : at + len(own)]) for at in range(0, len(gathered), len(own))]

    def all_gather_sized(self, own: bytes, sizes: Sequence[int]) -> list[bytes]:
        gathered = np.empty(sum(sizes), np.uint8)
        self.wait([self.comm.Iallgatherv([own, self.mpi.BYTE], [gathered, list(sizes), self.mpi.BYTE])], own, gathered)
        return [
            gathered[start:end].tobytes() for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))
        ]
