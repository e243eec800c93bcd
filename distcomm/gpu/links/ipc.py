"""GPU memory shared between the processes of one host, through CUDA IPC.

Processes that share a GPU take turns on it, so a kernel never waits for another rank: the hosts do, between ticks.
"""

from collections.abc import Sequence
from typing import Any

from distcomm.gpu.links.link import Link, Message
from distcomm.schedules.steps import Topology
from distcomm.tensors.libraries import load_cupy

_TICK = 2  # an even digest, which no plan has


class IpcLink(Link):
    bank_bytes = 64 << 20  # the turns of a tick take longer than its copies
    _local_peers: Sequence[int] = ()

    def allocate(self) -> Any:
        super().allocate()
        self.topology = Topology([range(self.channel.size)])
        return load_cupy().cuda.runtime.ipcGetMemHandle(self.memory.ptr).hex() if self.channel.size > 1 else None

    def connect(self, offers: Sequence[Any]) -> None:
        self._local_peers = local_peers = []
        for rank, offer in enumerate(offers):
            own = rank == self.channel.rank
            local_peers.append(
                self.memory.ptr if own else load_cupy().cuda.runtime.ipcOpenMemHandle(bytes.fromhex(offer))
            )

    def disconnect(self) -> None:
        for rank, address in enumerate(self._local_peers):
            if rank != self.channel.rank:
                load_cupy().cuda.runtime.ipcCloseMemHandle(address)
        self._local_peers = ()

    def outbox(self, tick: int, local_rank: int | None = None) -> int:
        """Nothing is received, so two banks alternate: local peers read one while the other is written."""
        return self._local_peers[self.channel.rank if local_rank is None else local_rank] + tick % 2 * self.bank_bytes

    def move(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        if self.channel.size > 1:
            self.synchronise()
            self.wire.agree(_TICK)
