"""One rank's steps with their buffers: which slot each message is written to, and where it is read from."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from distcomm.schedules.choice import choose
from distcomm.schedules.steps import OWN_INPUT, Pattern, Schedule, Step, Topology

# In place of a local peer, as in native/exchange/exchange.h.
FROM_INPUT, FROM_INBOX = -1, -2


class RoutedStep(NamedTuple):
    stage: int
    lane: int
    sources: list[tuple[int, int]]  # a local peer and a slot of its bank; or FROM_INBOX and the number of a receive
    reads: int
    writes: int
    keep: bool
    slot: int  # of this rank's bank; -1 if nothing is sent
    shared: bool  # a rank of this island reads the slot
    remote: list[int]

    @property
    def folds(self) -> bool:
        return len(self.sources) > 1 or self.reads != self.writes


class Receive(NamedTuple):
    stage: int  # the sender's
    lane: int
    peer: int
    form: int
    only_kept: bool


class Route(NamedTuple):
    steps: list[RoutedStep]
    receives: list[Receive]
    stages: int


def _order(step: Step, sender: int, size: int) -> tuple[int, int]:
    """Messages between two ranks match in this order. Each rank starts at its own lane, so that no peer is swamped."""
    return step.stage, (step.lane - sender) % size


def _in_order(schedule: Schedule, rank: int, size: int) -> list[Step]:
    return sorted(schedule.steps(rank), key=lambda step: _order(step, rank, size))


def route(schedule: Schedule, topology: Topology, rank: int) -> Route:
    size, local_peers = topology.size, topology.islands[topology.island_of[rank]]
    steps = _in_order(schedule, rank, size)
    reads = defaultdict(list)
    for at, step in enumerate(steps):
        for peer in step.sources:
            if peer != OWN_INPUT:
                reads[peer].append(at)

    receives: list[Receive] = []
    found = {}
    for peer, readers in reads.items():
        slots: Iterator[int] = iter(())
        if peer in local_peers:
            sending = [step for step in _in_order(schedule, peer, size) if step.to]
            slots = (slot for slot, step in enumerate(sending) if rank in step.to)
        for at in sorted(readers, key=lambda at: _order(steps[at], peer, size)):
            step = steps[at]
            if peer in local_peers:
                found[at, peer] = (local_peers.index(peer), next(slots))
            else:
                found[at, peer] = (FROM_INBOX, len(receives))
                only_kept = len(step.sources) == 1 and step.reads == step.writes and not step.to
                receives.append(Receive(step.stage - 1, step.lane, peer, step.reads, only_kept))

    routed, used = [], 0
    for at, step in enumerate(steps):
        sources = [(FROM_INPUT, 0) if peer == OWN_INPUT else found[at, peer] for peer in step.sources]
        remote = [peer for peer in step.to if topology.island_of[peer] != topology.island_of[rank]]
        slot, shared = used if step.to else -1, len(remote) < len(step.to)
        routed.append(
            RoutedStep(step.stage, step.lane, sources, step.reads, step.writes, step.keep, slot, shared, remote)
        )
        used += bool(step.to)
    return Route(routed, receives, schedule.stages)


@lru_cache(maxsize=64)
def routed(
    pattern: Pattern, topology: Topology, root: int, large: bool, ordered: bool, rank: int
) -> tuple[Schedule, Route]:
    schedule = choose(pattern, topology, root, large, ordered)
    return schedule, route(schedule, topology, rank)
