"""GPU memory moved by NCCL, which is started over MPI and entered only once all ranks have agreed."""

import importlib
import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from distcomm.gpu.links.link import Link, Message
from distcomm.tensors.libraries import load_cupy

_TURN = 4  # an even digest, which no plan has
_in_nccl = threading.Lock()


def _nccl() -> Any:
    return importlib.import_module("cupy.cuda.nccl")


def nccl_available() -> bool:
    try:
        return bool(_nccl().available and _nccl().get_version())
    except (ImportError, RuntimeError):
        return False


class NcclLink(Link):
    _comm: Any = None

    def allocate(self) -> Any:
        super().allocate()
        self.reduces = not self.ordered
        return _nccl().get_unique_id().hex() if self.channel.rank == 0 else None

    def connect(self, offers: Sequence[Any]) -> None:
        with self._exclusive():
            self._comm = _nccl().NcclCommunicator(self.channel.size, bytes.fromhex(offers[0]), self.channel.rank)

    def release(self) -> None:
        if self._comm:
            self._comm.abort()  # nothing is pending, and unlike destroy this never waits for other ranks
            self._comm = None
        super().release()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """NCCL deadlocks if ranks enter the calls of two groups in different orders.

        So a group goes ahead only while each of its ranks holds its process's lock, and otherwise backs off.
        """
        while True:
            held = _in_nccl.acquire(blocking=False)
            try:
                if self.wire.agree(_TURN * held):
                    yield
                    return
            finally:
                if held:
                    _in_nccl.release()
            time.sleep(random.SystemRandom().uniform(0, 1e-3))

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._exclusive():
            try:
                with super().turn():
                    yield
            except BaseException as error:
                self.abort_at_exit(f"an exchange stopped inside NCCL: {error!r}")  # its kernels wait for ever
                raise

    def move(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        nccl, stream = _nccl(), load_cupy().cuda.get_current_stream().ptr
        nccl.groupStart()
        for address, nbytes, peer in receives:
            self._comm.recv(address, nbytes, nccl.NCCL_UINT8, peer, stream)
        for address, nbytes, peer in sends:
            self._comm.send(address, nbytes, nccl.NCCL_UINT8, peer, stream)
        nccl.groupEnd()

    def reduce(self, dtype: str, count: int, scatter: bool) -> None:
        """Sums the first bank into the second."""
        nccl, stream = _nccl(), load_cupy().cuda.get_current_stream().ptr
        collective = self._comm.reduceScatter if scatter else self._comm.allReduce
        collective(self.bank(0), self.bank(1), count, getattr(nccl, f"NCCL_{dtype.upper()}"), nccl.NCCL_SUM, stream)
