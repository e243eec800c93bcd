"""A group's transport for host memory: shared banks within each island, MPI messages between islands."""

import glob
import mmap
from typing import NamedTuple

from distcomm import _native
from distcomm.schedules.steps import Schedule, Topology
from distcomm.transports import shm
from distcomm.transports.mpi import Channel

# Bytes that a rank sends in one tick. Within a host they must stay in its second-level cache; over MPI, each tick has a
# fixed cost that larger ones spread.
_CACHED_TICK = 256 << 10
_TIGHT_SLOT = 128 << 10  # where that cache also holds another rank's data, or the input that a pair folds a tick later
_SHARED_BANK = 1 << 20
_MESSAGE_BANK = 3 << 20
_SMALLEST_SLOT = 4 << 10


class _Framing(NamedTuple):
    """The most bytes of a chunk between islands, of one of its messages, and of its start that rides with a header."""

    chunk: int
    message: int
    rider: int


# A message that fits one of TCP's largest packets, and Open MPI's eager limit, is quicker than any longer one.
_OVER_TCP = _Framing(16 * 63 << 10, 63 << 10, 63 << 10)
# Within a host or over RDMA, MPI moves a long message without copying it, so only a short one gains by riding.
_WITHOUT_COPIES = _Framing(512 << 10, 512 << 10, 1 << 10)


class WireLayout(NamedTuple):
    """As in native/wire.h."""

    rank: int
    mate: int
    mates: int
    leaders: list[int]
    island: int
    shared: int
    inbox: int
    bank_bytes: int
    message_bytes: int
    rider_bytes: int
    crowded: bool


def has_rdma() -> bool:
    """Linux lists RoCE and EFA devices there too."""
    return bool(glob.glob("/sys/class/infiniband/*"))


def bank_bytes(topology: Topology) -> int:
    if len(topology.islands) == 1:
        return max(_SHARED_BANK, topology.size * _SMALLEST_SLOT)
    return max(_MESSAGE_BANK, 4 * topology.size * _SMALLEST_SLOT)  # no schedule is wider than four slots a rank


def island_bytes(topology: Topology, rank: int) -> int:
    mates = len(topology.islands[topology.island_of[rank]])
    return mates * (_native.BESIDE_BANKS + _native.BANKS * bank_bytes(topology))


class HostTransport:
    def __init__(self, channel: Channel, topology: Topology, shared: mmap.mmap, crowded: bool, over_tcp: bool) -> None:
        self.topology, self.crowded = topology, crowded
        self._framing = _OVER_TCP if over_tcp else _WITHOUT_COPIES
        island = topology.island_of[channel.rank]
        mates, bank = topology.islands[island], bank_bytes(topology)
        self.mates = len(mates)
        self._memory = (shared, shm.private(2 * bank))
        leaders = [members[0] for members in topology.islands]
        shared_at, inbox_at = map(shm.address_of, self._memory)
        layout = WireLayout(
            *(channel.rank, mates.index(channel.rank), len(mates), leaders, island, shared_at, inbox_at),
            *(bank, self._framing.message, self._framing.rider, crowded),
        )
        self.wire = _native.Wire(layout, channel.api(), channel.watch)

    @property
    def name(self) -> str:
        return "shm" if len(self.topology.islands) == 1 else "mpi" if self.topology.flat else "shm+mpi"

    def slot_bytes(self, schedule: Schedule) -> int:
        room = bank_bytes(self.topology) // schedule.width
        if len(self.topology.islands) > 1:
            room = min(room, self._framing.chunk)
        else:
            room = min(room, max(_CACHED_TICK // schedule.width, _CACHED_TICK // 4))
            if self.wire.swaps_banks or self.crowded:
                room = min(room, _TIGHT_SLOT)
        return room // 256 * 256

    def release(self) -> None:
        for memory in self._memory:
            memory.close()
