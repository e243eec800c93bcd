"""GPU memory moved by NCCL, which is started over MPI and entered only once all ranks have agreed."""

import ctypes
import importlib
import os
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from distcomm.gpu.links.enqueued import EnqueuedLink
from distcomm.gpu.links.link import Context, Move, Party, Step


def _nccl() -> Any:
    return importlib.import_module("cupy.cuda.nccl")


def nccl_available() -> bool:
    try:
        return bool(_nccl().available and _nccl().get_version())
    except (ImportError, RuntimeError):
        return False


def _abort(comm: Any, process: int) -> None:
    if os.getpid() == process:
        comm.abort()  # Nothing is pending, and unlike `destroy` this never waits for other ranks.
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(comm))


class _Communicator:
    """Ending one waits until every graph that uses it is gone. So graphs keep this, and it is not ended at exit."""

    def __init__(self, ranks: tuple[int, ...], identity: bytes, rank: int) -> None:
        self.ranks = ranks
        self.nccl = _nccl().NcclCommunicator(len(ranks), identity, ranks.index(rank))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.nccl))  # CuPy would end it when Python frees it.
        weakref.finalize(self, _abort, self.nccl, os.getpid()).atexit = False


class NcclLink(EnqueuedLink):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.reduces = not context.ordered
        # Until a collective has made the group's own, each pair that exchanges messages has one.
        self._communicators: dict[tuple[int, ...], _Communicator] = {}

    def offer(self, ranks: tuple[int, ...]) -> Any:
        is_needed = self.channel.rank == ranks[0] and ranks not in self._communicators
        return _nccl().get_unique_id().hex() if is_needed else None

    def connect(self, ranks: tuple[int, ...], offers: Sequence[Any]) -> None:
        if ranks not in self._communicators:
            self._communicators[ranks] = _Communicator(ranks, bytes.fromhex(offers[0]), self.channel.rank)

    def is_connected(self, ranks: tuple[int, ...]) -> bool:
        return self.group.ranks in self._communicators or ranks in self._communicators

    def check_errors(self) -> None:
        for communicator in list(self._communicators.values()):
            communicator.nccl.check_async_error()

    def release(self) -> None:
        self._communicators.clear()
        super().release()

    def needed_by_graphs(self) -> list[object]:
        return [*super().needed_by_graphs(), self._communicators[self.group.ranks]]

    def steps(self, moves: Sequence[Move], party: Party, first_bank: int) -> list[Step]:
        opening, pulse, closing = self.batches([(), (), ()])
        return [opening, *(partial(self._move, move, party.ranks, pulse) for move in moves), closing]

    def _move(self, move: Move, ranks: tuple[int, ...], pulse: Step, stream: int, stamp: int) -> None:
        nccl, communicator = _nccl(), self._communicators.get(self.group.ranks) or self._communicators[ranks]
        comm, place_of = communicator.nccl, communicator.ranks.index
        if move.reduction:
            dtype, elements, scatters = move.reduction
            collective = comm.reduceScatter if scatters else comm.allReduce
            collective(*self.banks, elements, getattr(nccl, f"NCCL_{dtype.upper()}"), nccl.NCCL_SUM, stream)
        else:
            nccl.groupStart()
            try:
                for address, nbytes, peer in move.receives:
                    comm.recv(address, nbytes, nccl.NCCL_UINT8, place_of(peer), stream)
                for address, nbytes, peer in move.sends:
                    comm.send(address, nbytes, nccl.NCCL_UINT8, place_of(peer), stream)
            finally:
                nccl.groupEnd()
        pulse(stream, stamp)
