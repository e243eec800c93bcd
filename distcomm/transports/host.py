"""A group's transport for host memory: shared banks within each island, MPI messages between islands."""

import glob
import mmap
from typing import NamedTuple

from distcomm import _native
from distcomm.schedules.steps import Schedule, Topology
from distcomm.transports import shm
from distcomm.transports.mpi import FIRST_USER_TAG, NOTE_TAG, Channel

# Bytes that a rank sends in one tick. Within a host they must stay in its second-level cache; over MPI, each tick has a
# fixed cost that larger ones spread.
_CACHED_TICK = 256 << 10
_TIGHT_SLOT = 128 << 10  # where that cache also holds another rank's data
# There it also holds the input that a pair folds a tick later. Not a power of two: AMD's first-level cache seems to
# confuse addresses that lie 32 such slots apart, give or take one, as the two streams of a lane of that length do.
_SWAPPED_SLOT = 140 << 10
_SHARED_BANK = 1 << 20
_MESSAGE_BANK = 3 << 20
_SMALLEST_SLOT = 4 << 10
_ROOMY_SLOT = 256 << 10
_WHOLE_MESSAGE = 2 << 20  # the chunk of a `send`, unless chunks are cut into packets


class Framing(NamedTuple):
    """How chunks travel, in bytes. Every rank of a group must use the same."""

    chunk: int  # the longest between islands
    whole: int  # a shorter chunk is cut into messages that each fit a packet
    rider: int  # the most of the first chunk that serves as a header, where it must be copied
    lone: int  # as in Slots
    shift: int = 0  # likewise
    swapped_slot: int = _SWAPPED_SLOT  # if given, two ranks alone on a host swap their slots when both send
    crowded_slot: int = 0  # if given, the longest slot on one host whose ranks outnumber its cores
    one_shot_chunk: int = 0  # if given, it replaces `chunk` in such a schedule


_OVER_TCP = Framing(512 << 10, 384 << 10, 63 << 10, 512 << 10)
# AMD's last-level cache, unless it is Zen 1's small one, is quick enough for longer chunks, and there packets beat long
# messages at any length.
_OVER_TCP_ON_AMD = Framing(16 * 63 << 10, 2 << 20, 63 << 10, 512 << 10)
# From Zen 4 on, the second-level cache is twice as large. It can hold a sent chunk until that is folded.
_OVER_TCP_ON_ZEN4 = _OVER_TCP_ON_AMD._replace(one_shot_chunk=8 * 63 << 10)
# Within a host or over RDMA, MPI moves a long message without copying it, so only a short one gains by riding.
_WITHOUT_COPIES = Framing(512 << 10, 0, 1 << 10, 32 << 10)
# AMD's processors are slow to overwrite a slot that the reader's second-level cache still holds. Where ranks take turns
# on a core, fewer turns gain more than a nearer cache.
_ON_ONE_AMD_HOST = _WITHOUT_COPIES._replace(shift=_CACHED_TICK, crowded_slot=512 << 10)
_ON_ONE_ZEN1_HOST = _ON_ONE_AMD_HOST._replace(swapped_slot=0)  # a swap is untimed there
_ON_ONE_ZEN4_HOST = _ON_ONE_AMD_HOST._replace(chunk=1 << 20, swapped_slot=2 * _SWAPPED_SLOT)


class Slots(NamedTuple):
    """Where a schedule's slots lie in a bank, in bytes. Every rank of an island must use the same."""

    nbytes: int
    shift: int  # by which they move at every second use of the bank
    swapped: bool  # then a lane's chunks are alike: a short one would leave the rest of a slot in the wrong cache
    lone: int  # if given, so much of one tensor shares no chunk with others. MPI can then use it where it lies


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
    whole_bytes: int
    rider_bytes: int
    flat: bool
    crowded: bool
    swaps_banks: bool


class PostLayout(NamedTuple):
    """As in native/post.h."""

    rank: int
    mates: list[int]
    pipes: int
    chunk_bytes: int
    note_tag: int = NOTE_TAG
    first_tag: int = FIRST_USER_TAG


def describe_machine() -> dict[str, bool]:
    rdma = bool(glob.glob("/sys/class/infiniband/*"))  # Linux lists RoCE and EFA devices there too
    later_amd = _native.IS_AMD and not _native.IS_ZEN1
    return {"rdma": rdma, "amd": _native.IS_AMD, "later_amd": later_amd, "zen4": later_amd and _native.IS_ZEN4_OR_LATER}


def choose_framing(hosts: Topology, machines: list[dict[str, bool]]) -> Framing:
    every = {trait: all(machine[trait] for machine in machines) for trait in machines[0]}
    if len(hosts.islands) == 1:
        if every["later_amd"]:
            return _ON_ONE_ZEN4_HOST if every["zen4"] else _ON_ONE_AMD_HOST
        return _ON_ONE_ZEN1_HOST if every["amd"] else _WITHOUT_COPIES
    if every["rdma"]:
        return _WITHOUT_COPIES
    return _OVER_TCP_ON_ZEN4 if every["zen4"] else _OVER_TCP_ON_AMD if every["later_amd"] else _OVER_TCP


def bank_bytes(topology: Topology) -> int:
    if len(topology.islands) == 1:
        return max(_SHARED_BANK, topology.size * _SMALLEST_SLOT)
    return max(_MESSAGE_BANK, 4 * topology.size * _SMALLEST_SLOT)  # no schedule is wider than four slots a rank


def island_bytes(topology: Topology, rank: int) -> int:
    mates = len(topology.islands[topology.island_of[rank]])
    return mates * (_native.BESIDE_BANKS + _native.BANKS * bank_bytes(topology) + _native.PIPES_BYTES)


class HostTransport:
    def __init__(
        self, channel: Channel, hosts: Topology, topology: Topology, shared: mmap.mmap, crowded: bool, framing: Framing
    ) -> None:
        self.topology, self.crowded = topology, crowded
        self._framing = framing
        island = topology.island_of[channel.rank]
        mates, bank = topology.islands[island], bank_bytes(topology)
        self.cache_sharers = len(hosts.islands[hosts.island_of[channel.rank]])
        self._swaps_banks = len(mates) == topology.size == 2 and framing.swapped_slot > 0
        self._memory = (shared, shm.private(2 * bank))
        leaders = [members[0] for members in topology.islands]
        shared_at, inbox_at = map(shm.address_of, self._memory)
        layout = WireLayout(
            *(channel.rank, mates.index(channel.rank), len(mates), leaders, island, shared_at, inbox_at),
            *(bank, framing.whole, framing.rider, topology.flat, crowded, self._swaps_banks),
        )
        self.wire = _native.Wire(layout, channel.api(), channel.watch)
        self.message_chunk = framing.chunk if framing.whole else _WHOLE_MESSAGE
        pipes_at = shared_at + len(shared) - len(mates) * _native.PIPES_BYTES
        self.post = _native.Post(PostLayout(channel.rank, list(mates), pipes_at, self.message_chunk), self.wire)

    @property
    def name(self) -> str:
        return "shm" if len(self.topology.islands) == 1 else "mpi" if self.topology.flat else "shm+mpi"

    def slots(self, schedule: Schedule) -> Slots:
        room, shift = bank_bytes(self.topology) // schedule.width, 0
        # Where only one of a pair sends, the other has nothing to leave in the slots that it reads.
        swapped = self._swaps_banks and all(any(step.to for step in schedule.steps(rank)) for rank in range(2))
        if len(self.topology.islands) > 1:
            room = min(room, (schedule.one_shot and self._framing.one_shot_chunk) or self._framing.chunk)
        elif self.crowded and self._framing.crowded_slot:
            room = min(room, self._framing.crowded_slot)
        elif swapped:
            room = min(room, self._framing.swapped_slot)
        else:
            room = min(room, max(_CACHED_TICK // schedule.width, _CACHED_TICK // 4))
            if self.crowded:
                room = min(room, _TIGHT_SLOT)
            if room * schedule.width <= self._framing.shift:
                shift = self._framing.shift
        lone = self._framing.lone if self._cuts_at_tensors(schedule, room) else 0
        return Slots(room // 256 * 256, shift, swapped, lone)

    def _cuts_at_tensors(self, schedule: Schedule, room: int) -> bool:
        """That adds rounds, which ranks count alike only if all see every lane.

        It does not pay where many ranks have made slots short, or in recut lanes, whose short chunks would fall in
        different rounds.
        """
        only_messages = len(self.topology.islands) == self.topology.size > 1
        return only_messages and not (schedule.private or schedule.recut) and room >= _ROOMY_SLOT

    def release(self) -> None:
        self.post.close()
        for memory in self._memory:
            memory.close()
