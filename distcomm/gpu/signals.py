"""Words of host memory that streams write and wait for, with no kernel. Hosts and other processes can see them too."""

import mmap
import os
import struct
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_uint64, c_void_p
from typing import NamedTuple

from distcomm.errors import DistcommError
from distcomm.gpu.streams import FOR_UPLOADS, side_stream
from distcomm.host import shm
from distcomm.host.mpi import poll
from distcomm.tensors import driver

STAMP = -1  # In the place of a value, it stands for the number of the call that the batch is run for.
_WAIT, _WRITE = 1, 2
_UNTIL_EQUAL = 1
_PORTABLE_AND_MAPPED = 3
_LONGEST_BATCH = 255
_BEFORE_VALUE, _AFTER_VALUE = struct.Struct("I4xQ"), struct.Struct("4xI20x")  # CUstreamBatchMemOpParams


class Operation(NamedTuple):
    kind: int
    address: int
    value: int


def _unregister(memory: mmap.mmap, context: int, process: int) -> None:
    """It may run on any thread, in the middle of a call for another GPU."""
    if os.getpid() == process:
        with suppress(RuntimeError):  # After an error on the GPU, every call fails.
            driver.call("cuCtxPushCurrent_v2", context)
            try:
                driver.call("cuMemHostUnregister", shm.address_of(memory))
            finally:
                driver.call("cuCtxPopCurrent_v2", c_void_p())


class Page:
    """Words of 32 bits in shared memory, which the current GPU can reach for as long as this exists."""

    def __init__(self, offer: shm.Offer, words: int) -> None:
        nbytes = page_bytes(words)
        memory, address = shm.attach(offer, nbytes), c_uint64()
        driver.call("cuMemHostRegister_v2", shm.address_of(memory), nbytes, _PORTABLE_AND_MAPPED)
        driver.call("cuCtxGetCurrent", context := c_void_p())
        weakref.finalize(self, _unregister, memory, context.value or 0, os.getpid()).atexit = False
        driver.call("cuMemHostGetDevicePointer_v2", address, shm.address_of(memory), 0)
        self.words, self._address = memoryview(memory).cast("I"), address.value

    def write(self, word: int, value: int) -> Operation:
        """It comes after all that the stream has written before, for every observer."""
        return Operation(_WRITE, self._address + 4 * word, value)

    def wait(self, word: int, value: int) -> Operation:
        """It has no timeout."""
        return Operation(_WAIT, self._address + 4 * word, value)


def page_bytes(words: int) -> int:
    return -(-4 * words // mmap.PAGESIZE) * mmap.PAGESIZE


class Batch:
    """Operations that a stream carries out in order."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        starts = range(0, len(operations), _LONGEST_BATCH)
        parts = [operations[start : start + _LONGEST_BATCH] for start in starts]
        self._parts = [(len(part), _around_stamps(part)) for part in parts]

    def __call__(self, stream: int, stamp: int) -> None:
        value = stamp.to_bytes(4, "little")
        for count, pieces in self._parts:
            driver.call("cuStreamBatchMemOp_v2", stream, count, value.join(pieces), 0)


def _around_stamps(operations: Sequence[Operation]) -> list[bytes]:
    """The operations' bytes, cut wherever the stamp belongs."""
    pieces = [b""]
    for kind, address, value in operations:
        pieces[-1] += _BEFORE_VALUE.pack(kind, address)
        if value == STAMP:
            pieces.append(b"")
        else:
            pieces[-1] += value.to_bytes(4, "little")
        pieces[-1] += _AFTER_VALUE.pack(_UNTIL_EQUAL if kind == _WAIT else 0)
    return pieces


def probe(page: Page, arrived: int, may_go: int, device: int, timeout: float) -> None:
    """Raises unless a stream really waits for a word, which CUDA does not promise on virtual GPUs."""

    def watch(_: int, seconds: float) -> None:
        if seconds > timeout:
            raise DistcommError("a stream on this GPU does not see what the host writes")

    words, stream = page.words, side_stream(device, FOR_UPLOADS).ptr
    try:
        Batch([page.write(arrived, 1), page.wait(may_go, 1), page.write(arrived, 2)])(stream, 0)
        poll(lambda: words[arrived] or driver.is_idle(stream), watch)
        time.sleep(1e-3)
        if words[arrived] != 1:
            raise DistcommError("a stream on this GPU does not wait for host memory")
    finally:
        words[may_go] = 1
    poll(lambda: words[arrived] == 2, watch)
