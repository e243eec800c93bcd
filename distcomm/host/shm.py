"""Memory that the ranks of one host share.

It is an anonymous file, which the others open through the creator's entry in /proc. So it has no name to leave behind,
whatever ends the job, and the size of /dev/shm does not limit it.
"""

import ctypes
import mmap
import os
import secrets
from typing import NamedTuple

_CLOSE_ON_EXEC = 1


class Offer(NamedTuple):
    pid: int
    descriptor: int
    name: str


def create(nbytes: int) -> Offer:
    """The caller closes the descriptor once every local peer has attached."""
    name = f"distcomm-{secrets.token_hex(8)}"
    # Python has os.memfd_create only if it was built against a recent C library, which conda's is not.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    try:
        os.ftruncate(descriptor, nbytes)
    except OSError:
        os.close(descriptor)
        raise
    return Offer(os.getpid(), descriptor, name)


def attach(offer: Offer, nbytes: int) -> mmap.mmap:
    path = f"/proc/{offer.pid}/fd/{offer.descriptor}"
    if offer.name not in os.readlink(path):  # in another container, that process number is someone else's
        raise OSError(f"{path} is not the memory that was offered")
    with open(path, "r+b", buffering=0) as file:
        return mmap.mmap(file.fileno(), nbytes)


def private(nbytes: int) -> mmap.mmap:
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
