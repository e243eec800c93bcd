"""Schedules that bring a lane from its owner to every rank.

The lane enters each island once, at its delegate, which passes it on to other islands and to its own local peers.
Islands are numbered by their place after the owner's, and `fanout` 1 makes a ring of them, 2 a binary tree.
"""

from distcomm.schedules.steps import Step, Topology


def depth(place: int, fanout: int) -> int:
    return place if fanout == 1 else (place + 1).bit_length() - 1


def spread_stages(topology: Topology, fanout: int) -> int:
    """How many follow the owner's."""
    count = len(topology.islands)
    return max(1, depth(count - 1, fanout) + (count < topology.size))


def spread(topology: Topology, rank: int, owner: int, first: Step, fanout: int) -> Step:
    """This rank's step. `first` is the owner's, which has the lane in hand; the others follow its stage and form."""
    island, origin, count = topology.island_of[rank], topology.island_of[owner], len(topology.islands)
    place, lane, form = (island - origin) % count, first.lane, first.writes
    stage, delegate = first.stage + depth(place, fanout), topology.delegate(island, lane, owner)
    if rank != delegate:
        return Step(stage + 1, lane, [delegate], keep=True, reads=form, writes=form)
    children = range(place * fanout + 1, min(count, (place + 1) * fanout + 1))
    to = [topology.delegate(origin + child, lane, owner) for child in children]
    to += [peer for peer in topology.islands[island] if peer != rank]
    if rank == owner:
        return first._replace(to=to)
    parent = topology.delegate(origin + (place - 1) // fanout, lane, owner)
    return Step(stage, lane, [parent], to, keep=True, reads=form, writes=form)
