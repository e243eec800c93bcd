"""GPU memory shared between the processes of one host, through CUDA IPC.

Processes that share a GPU take turns on it, so a kernel never waits for another rank: the hosts do, between ticks.
"""

from collections.abc import Sequence
from typing import Any

from distcomm.schedules.steps import Topology
from distcomm.tensors.libraries import load_cupy
from distcomm.transports.link import Link, Message

_TICK = 2  # an even digest, which no plan has


class IpcLink(Link):
    bank_bytes = 64 << 20  # the turns of a tick take longer than its copies
    _mates: Sequence[int] = ()

    def allocate(self) -> Any:
        super().allocate()
        self.topology = Topology([range(self.channel.size)])
        return load_cupy().cuda.runtime.ipcGetMemHandle(self.memory.ptr).hex() if self.channel.size > 1 else None

    def connect(self, offers: Sequence[Any]) -> None:
        self._mates = mates = []
        for rank, offer in enumerate(offers):
            own = rank == self.channel.rank
            mates.append(self.memory.ptr if own else load_cupy().cuda.runtime.ipcOpenMemHandle(bytes.fromhex(offer)))

    def release(self) -> None:
        for rank, address in enumerate(self._mates):
            if rank != self.channel.rank:
                load_cupy().cuda.runtime.ipcCloseMemHandle(address)
        self._mates = ()
        super().release()

    def outbox(self, tick: int, mate: int | None = None) -> int:
        """Nothing is received, so two banks alternate: mates read one while the other is written."""
        return self._mates[self.channel.rank if mate is None else mate] + tick % 2 * self.bank_bytes

    def move(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        if self.channel.size > 1:
            self.synchronise()
            self.wire.agree(_TICK)
