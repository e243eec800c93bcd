"""GPU memory moved through pinned host memory, in pieces, so that both copies overlap the messages."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from distcomm.gpu.links.blocking import BlockingLink
from distcomm.gpu.links.link import Message, Move
from distcomm.host.mpi import GPU_TAG
from distcomm.tensors.driver import has_happened, record
from distcomm.tensors.libraries import load_cupy

_PIECE = 2 << 20


def _pieces(messages: Sequence[Message]) -> Iterator[Message]:
    for address, nbytes, peer in messages:
        for at in range(0, nbytes, _PIECE):
            yield Message(address + at, min(_PIECE, nbytes - at), peer)


class StagedLink(BlockingLink):
    _pinned: Any = None

    def allocate(self) -> None:
        super().allocate()
        self._pinned = load_cupy().cuda.PinnedMemory(2 * self.bank_bytes)  # It mirrors the two banks.

    def release(self) -> None:
        self._pinned = None
        super().release()

    def move(self, move: Move, stream: int, stamp: int) -> None:
        cuda, comm, memory = load_cupy().cuda, self.channel.comm, self.channel.memory
        runtime, mirror = cuda.runtime, self._pinned.ptr - self.memory.ptr
        last_read = record(stream)
        leaving: deque[tuple[Any, Message]] = deque()
        for piece in _pieces(move.sends):
            runtime.memcpyAsync(piece.address + mirror, piece.address, piece.nbytes, runtime.memcpyDeviceToHost, stream)
            leaving.append((record(stream), piece))
        self.channel.until(lambda: has_happened(last_read))  # the last tick's uploads have left the pinned memory
        arriving = deque(
            (comm.Irecv(memory(piece.address + mirror, piece.nbytes), piece.peer, GPU_TAG), piece)
            for piece in _pieces(move.receives)
        )
        sent = []

        def advance() -> bool:
            while leaving and has_happened(leaving[0][0]):
                address, nbytes, peer = leaving.popleft()[1]
                sent.append(comm.Isend(memory(address + mirror, nbytes), peer, GPU_TAG))
            while arriving and arriving[0][0].Test():
                address, nbytes, _ = arriving.popleft()[1]
                runtime.memcpyAsync(address, address + mirror, nbytes, runtime.memcpyHostToDevice, stream)
            return self.channel.mpi.Request.Testall(sent) and not leaving and not arriving

        self.channel.until(advance)
