"""The seam for GPU transports: staging memory on the device, and a way to move slots of it between ranks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import distcomm._native as _native
from distcomm.gpu.graphs import Capture
from distcomm.gpu.tables import Addresses, Table
from distcomm.host.mpi import Channel
from distcomm.schedules.steps import Topology
from distcomm.tensors.libraries import load_cupy

WORK_BYTES = 16 << 20  # What one kernel writes to a work area is still in the GPU's cache when the next reads it.


class Message(NamedTuple):
    address: int
    nbytes: int
    peer: int


class Reduction(NamedTuple):
    """The link's own sum of all ranks' first banks, into the second."""

    dtype: str
    elements: int
    scatters: bool


class Move(NamedTuple):
    """What passes between the ranks after a tick."""

    sends: Sequence[Message]
    receives: Sequence[Message]
    reduction: Reduction | None = None


class Party(NamedTuple):
    """The ranks of an exchange; those that may read what this rank sends; and those whose data it may read."""

    ranks: tuple[int, ...]
    readers: tuple[int, ...]
    writers: tuple[int, ...]


Step = Callable[[int, int], object]  # It takes the stream, and the stamp of the call.


class Script(NamedTuple):
    """All that a call queues: tables, a step of the link, more tables, and so on."""

    name: str
    party: Party
    queued: list[Table | Step]
    moves: int

    def play(self, addresses: Addresses, stream: int, stamp: int) -> None:
        for each in self.queued:
            if isinstance(each, Table):
                each.run(addresses, stream)
            else:
                each(stream, stamp)


class Context(NamedTuple):
    """What a link needs of its group."""

    channel: Channel
    wire: _native.Wire
    device: int
    ordered: bool
    timeout: Callable[[], float]
    abort_at_exit: Callable[[str], None]


class Link:
    """Staging memory is a bank to send from, a bank to receive in, and work areas for a fold's input and output.

    A tick's kernels and its move run one after the other on one stream, so no bank is needed twice.
    The link's device is current in every method.
    """

    bank_bytes = 32 << 20
    reduces = False  # It has a reduction of its own, which may be used.
    first_bank = 0  # that the next collective sends from

    def __init__(self, context: Context) -> None:
        self.context, self.channel, self.wire = context, context.channel, context.wire
        everyone = tuple(range(self.channel.size))
        others = tuple(rank for rank in everyone if rank != self.channel.rank)
        self.group = Party(everyone, others, others)
        self.topology = Topology([[rank] for rank in everyone])
        self.memory: Any = None
        self.banks = self.work_areas = (0, 0)  # addresses

    def allocate(self) -> None:
        # It is not the pool's, since IPC shares whole allocations.
        self.memory = load_cupy().cuda.Memory(2 * (self.bank_bytes + WORK_BYTES))
        self.banks, end = self.banks_at(self.memory.ptr), self.memory.ptr + 2 * self.bank_bytes
        self.work_areas = end, end + WORK_BYTES

    def banks_at(self, staging: int) -> tuple[int, int]:
        return staging, staging + self.bank_bytes

    def offer(self, ranks: tuple[int, ...]) -> Any:
        """What those ranks need to know of this one to connect, as JSON values."""

    def connect(self, ranks: tuple[int, ...], offers: Sequence[Any]) -> None:
        """The ranks are the whole group, or the two of a message."""

    def is_idle(self) -> bool:
        """Whether the GPU has finished all calls."""
        return True

    def disconnect(self) -> None:
        """Stops using the other ranks' memory. Every rank does this, once it is idle, before any releases its own."""

    def release(self) -> None:
        self.memory = None

    def outbox(self, tick: int, rank: int | None = None) -> int:
        """Where this rank, or a local peer, puts what it sends during a tick. Ticks count from the first bank."""
        return self.banks[0]

    def steps(self, moves: Sequence[Move], party: Party, first_bank: int) -> list[Step]:
        """One for before the first tick, one for each move, and one for after the last tick."""
        raise NotImplementedError

    def run_collective(self, script: Script, addresses: Addresses, stream: int, capture: Capture | None) -> None:
        """All ranks have agreed on it."""
        raise NotImplementedError
