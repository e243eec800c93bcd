"""The seam for GPU transports: staging memory on the device, and a way to move slots of it between ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import distcomm._native as _native
from distcomm.gpu.streams import current_stream
from distcomm.host.mpi import Channel
from distcomm.schedules.steps import Topology
from distcomm.tensors.gpu_memory import is_idle
from distcomm.tensors.libraries import load_cupy


class Message(NamedTuple):
    address: int
    nbytes: int
    peer: int


class Link:
    """Staging memory is four banks: what is sent, what is received, and the input and the output of a fold.

    A tick's kernels and its move run one after the other on the current stream, so no bank is needed twice.
    """

    bank_bytes = 32 << 20
    reduces = False  # it has a reduction of its own, which may be used

    def __init__(
        self, channel: Channel, wire: _native.Wire, ordered: bool, abort_at_exit: Callable[[str], None]
    ) -> None:
        self.channel, self.wire, self.ordered, self.abort_at_exit = channel, wire, ordered, abort_at_exit
        self.topology = Topology([[rank] for rank in range(channel.size)])
        self.memory: Any = None

    def allocate(self) -> Any:
        """Gives what the other ranks need to know, as JSON values."""
        self.memory = load_cupy().cuda.Memory(4 * self.bank_bytes)  # not the pool's: IPC shares whole allocations

    def connect(self, offers: Sequence[Any]) -> None:
        pass

    def disconnect(self) -> None:
        """Stops using the other ranks' memory. Every rank does this before any releases its own."""

    def release(self) -> None:
        self.memory = None

    def bank(self, number: int) -> int:
        return int(self.memory.ptr) + number * self.bank_bytes

    def outbox(self, tick: int, local_rank: int | None = None) -> int:
        """Where this rank, or a local peer in its island, puts what it sends during a tick."""
        return self.bank(0)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Encloses one exchange."""
        yield
        self.synchronise()

    def move(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        raise NotImplementedError

    def reduce(self, dtype: str, count: int, scatter: bool) -> None:
        raise NotImplementedError

    def synchronise(self) -> None:
        self.channel.until(partial(is_idle, current_stream()))
