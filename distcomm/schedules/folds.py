"""Schedules that reduce a lane onto its owner. Each gives one rank's steps; the owner's last has the result."""

from distcomm.schedules.steps import INPUT, OWN_INPUT, PARTIAL, RESULT, Step, Topology


def _inputs_of(members: tuple[int, ...] | range, rank: int) -> list[int]:
    return [OWN_INPUT if member == rank else member for member in members]


def direct(topology: Topology, rank: int, lane: int, owner: int) -> list[Step]:
    """Every rank sends to the owner, which folds in rank order. Two stages."""
    if rank != owner:
        return [Step(0, lane, [OWN_INPUT], [owner])]
    return [Step(1, lane, _inputs_of(range(topology.size), rank), reads=INPUT, writes=RESULT)]


def two_level(topology: Topology, rank: int, lane: int, owner: int) -> list[Step]:
    """Each island folds its own ranks, and the owner folds the islands' results. Three stages."""
    island = topology.island_of[rank]
    delegate = topology.delegate(island, lane, owner)
    if rank != delegate:
        return [Step(0, lane, [OWN_INPUT], [delegate])]
    steps = [Step(1, lane, _inputs_of(topology.islands[island], rank), [owner], writes=PARTIAL)]
    if rank == owner:
        delegates = [topology.delegate(at, lane, owner) for at in range(len(topology.islands))]
        steps.append(Step(2, lane, delegates, reads=PARTIAL, writes=RESULT))
    return steps


def ring(topology: Topology, rank: int, lane: int, owner: int) -> list[Step]:
    """The partial result goes round the islands and ends at the owner, so each talks to one neighbour only.

    The order of the fold then depends on the lane. One stage more than there are islands.
    """
    island, count = topology.island_of[rank], len(topology.islands)
    place = (island - topology.island_of[owner] - 1) % count
    before, delegate, after = (topology.delegate(island + offset, lane, owner) for offset in (-1, 0, 1))
    stage = max(1, place)
    if rank != delegate:
        return [Step(stage - 1, lane, [OWN_INPUT], [delegate])]
    members = _inputs_of(topology.islands[island], rank)
    if place == 0:
        return [Step(stage, lane, members, [after], writes=PARTIAL)]
    to, writes = ([], RESULT) if rank == owner else ([after], PARTIAL)
    return [
        Step(stage, lane, members, [rank], writes=PARTIAL),
        Step(stage + 1, lane, [before, rank], to, reads=PARTIAL, writes=writes),
    ]
