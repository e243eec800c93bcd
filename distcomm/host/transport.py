"""A group's transport for host memory: shared banks within each island, MPI messages between islands."""

import glob
import mmap
from typing import NamedTuple

import distcomm._native as _native
from distcomm.host import shm
from distcomm.host.mpi import FIRST_USER_TAG, NOTE_TAG, Channel
from distcomm.host.tuning import Chunking
from distcomm.schedules.choice import SMALL_LANE
from distcomm.schedules.routes import Route, routed
from distcomm.schedules.steps import Pattern, Schedule, Topology

# Bytes that a rank sends in one tick. Within a host they must stay in its second-level cache; over MPI, each tick has a
# fixed cost that larger ones spread.
_CACHED_TICK = 256 << 10
_TIGHT_SLOT = 128 << 10  # where that cache also holds another rank's data
_SHARED_BANK = 1 << 20
_MESSAGE_BANK = 3 << 20
_SMALLEST_SLOT = 4 << 10
_ROOMY_SLOT = 256 << 10
_RDMA_CHUNK = 512 << 10
_WHOLE_MESSAGE = 2 << 20  # the chunk of a `send`, unless chunks are cut into packets


class Framing(NamedTuple):
    """How chunks travel between islands, in bytes. Every rank of a group must use the same."""

    chunk: int  # the longest
    one_shot_chunk: int  # It replaces `chunk` in such a schedule.
    whole: int  # a shorter chunk is cut into messages that each fit a packet
    piggyback: int  # the most of the first chunk that serves as a header, where it must be copied
    lone: int  # as in Slots


class Slots(NamedTuple):
    """Where a schedule's slots lie in a bank, in bytes. Every rank of an island must use the same."""

    nbytes: int
    swapped: bool  # then a lane's chunks are alike: a short one would leave the rest of a slot in the wrong cache
    lone: int  # if given, so much of one tensor shares no chunk with others. MPI can then use it where it lies


class _Scheduled(NamedTuple):
    schedule: Schedule
    route: Route
    slots: Slots


class _Schedules(NamedTuple):
    """As in native/plan/recipe.h."""

    small: _Scheduled
    large: _Scheduled
    small_lane: int
    cache_sharers: int


class WireLayout(NamedTuple):
    """As in native/wire/wire.h."""

    rank: int
    local_rank: int
    local_size: int
    leaders: list[int]
    island: int
    shared: int
    inbox: int
    bank_bytes: int
    whole_bytes: int
    piggyback_bytes: int
    flat: bool
    oversubscribed: bool
    swaps_banks: bool


class PostLayout(NamedTuple):
    """As in native/p2p/post.h."""

    rank: int
    local_peers: list[int]
    pipes: int
    chunk_bytes: int
    note_tag: int = NOTE_TAG
    first_tag: int = FIRST_USER_TAG


def has_rdma() -> bool:
    return bool(glob.glob("/sys/class/infiniband/*"))  # Linux lists RoCE and EFA devices there too


def _framing(hosts: Topology, rdma: bool, chunking: Chunking) -> Framing:
    if len(hosts.islands) > 1 and not rdma:
        return Framing(
            chunking.tcp_chunk, chunking.tcp_one_shot_chunk, chunking.tcp_whole_from, piggyback=63 << 10, lone=512 << 10
        )
    # Within a host or over RDMA, MPI moves a long message without copying it, so only a short one gains by riding.
    chunk = chunking.one_host_chunk if len(hosts.islands) == 1 else _RDMA_CHUNK
    return Framing(chunk, chunk, whole=0, piggyback=1 << 10, lone=32 << 10)


def bank_bytes(topology: Topology) -> int:
    if len(topology.islands) == 1:
        return max(_SHARED_BANK, topology.size * _SMALLEST_SLOT)
    return max(_MESSAGE_BANK, 4 * topology.size * _SMALLEST_SLOT)  # no schedule is wider than four slots a rank


def island_bytes(topology: Topology, rank: int) -> int:
    local_size = len(topology.islands[topology.island_of[rank]])
    return local_size * (_native.BESIDE_BANKS + _native.BANKS * bank_bytes(topology) + _native.PIPES_BYTES)


class HostTransport:
    def __init__(
        self,
        channel: Channel,
        hosts: Topology,
        topology: Topology,
        shared: mmap.mmap,
        oversubscribed: bool,
        rdma: bool,
        chunking: Chunking,
    ) -> None:
        self.topology, self.oversubscribed, self._rank = topology, oversubscribed, channel.rank
        self._framing = framing = _framing(hosts, rdma, chunking)
        self._chunking = chunking
        island = topology.island_of[channel.rank]
        local_peers, bank = topology.islands[island], bank_bytes(topology)
        self._cache_sharers = len(hosts.islands[hosts.island_of[channel.rank]])
        self._swaps_banks = len(local_peers) == topology.size == 2 and chunking.swapped_slot > 0
        self._memory = (shared, shm.private(2 * bank))
        leaders = [members[0] for members in topology.islands]
        shared_at, inbox_at = map(shm.address_of, self._memory)
        layout = WireLayout(
            *(channel.rank, local_peers.index(channel.rank), len(local_peers), leaders, island, shared_at, inbox_at),
            *(bank, framing.whole, framing.piggyback, topology.flat, oversubscribed, self._swaps_banks),
        )
        self.wire = _native.Wire(layout, channel.api(), channel.watch)
        self.message_chunk = framing.chunk if framing.whole else _WHOLE_MESSAGE
        pipes_at = shared_at + len(shared) - len(local_peers) * _native.PIPES_BYTES
        self.post = _native.Post(PostLayout(channel.rank, list(local_peers), pipes_at, self.message_chunk), self.wire)

    @property
    def name(self) -> str:
        return "shm" if len(self.topology.islands) == 1 else "mpi" if self.topology.flat else "shm+mpi"

    def schedules(self, pattern: Pattern, root: int, ordered: bool) -> _native.Schedules:
        both = (routed(pattern, self.topology, root, large, ordered, self._rank) for large in (False, True))
        small, large = (_Scheduled(schedule, route, self.slots(schedule)) for schedule, route in both)
        return _native.Schedules(_Schedules(small, large, SMALL_LANE, self._cache_sharers))

    def slots(self, schedule: Schedule) -> Slots:
        room = bank_bytes(self.topology) // schedule.width
        # Where only one of a pair sends, the other has nothing to leave in the slots that it reads.
        swapped = self._swaps_banks and all(any(step.to for step in schedule.steps(rank)) for rank in range(2))
        if len(self.topology.islands) > 1:
            room = min(room, self._framing.one_shot_chunk if schedule.one_shot else self._framing.chunk)
        elif self.oversubscribed and self._chunking.oversubscribed_slot:
            room = min(room, self._chunking.oversubscribed_slot)
        elif swapped:
            room = min(room, self._chunking.swapped_slot)
        else:
            room = min(room, max(_CACHED_TICK // schedule.width, _CACHED_TICK // 4))
            if self.oversubscribed:
                room = min(room, _TIGHT_SLOT)
        lone = self._framing.lone if self._cuts_at_tensors(schedule, room) else 0
        return Slots(room // 256 * 256, swapped, lone)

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
