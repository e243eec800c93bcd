"""Plays whole schedules in one process. A chunk is the ranks folded into it, nested in the fold's order."""

from collections import Counter, defaultdict, deque
from itertools import product
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distcomm.host.transport import bank_bytes
from distcomm.schedules.choice import choose
from distcomm.schedules.routes import FROM_INBOX, FROM_INPUT, route
from distcomm.schedules.steps import OWN_INPUT, RESULT, Pattern, Topology, arrival_lanes

REDUCTIONS = ("all_reduce", "reduce_scatter", "reduce")


def blocks(hosts, each):
    return Topology([range(host * each, (host + 1) * each) for host in range(hosts)])


def folded(chunks):
    return chunks[0] if len(chunks) == 1 else tuple(chunks)


def ranks_in(chunk):
    return [rank for part in chunk for rank in ranks_in(part)] if isinstance(chunk, tuple) else [chunk]


def play(schedule, topology):
    """Runs the routed steps as the executors do: slots are read a tick later, and messages match in order per pair."""
    routes = [route(schedule, topology, rank) for rank in range(topology.size)]
    kept, banks, inboxes = [{} for _ in routes], {}, {}
    for stage in range(schedule.stages):
        written, posted = {}, defaultdict(deque)
        for rank, own in enumerate(routes):
            mates = topology.islands[topology.island_of[rank]]
            for step in (step for step in own.steps if step.stage == stage):
                chunks = []
                for mate, slot in step.sources:
                    if mate == FROM_INPUT:
                        chunks.append(rank)
                        continue
                    lane, form, chunk = inboxes[rank, slot] if mate == FROM_INBOX else banks[mates[mate], slot]
                    assert form == step.reads and form in schedule.forms
                    assert lane == step.lane or step.lane >= topology.size  # all_to_all renumbers what arrives
                    chunks.append(chunk)
                message = step.lane, step.writes, folded(chunks)
                assert step.slot < schedule.width and len(own.receives) <= schedule.width
                written[rank, step.slot] = message
                for peer in step.remote:
                    posted[rank, peer].append(message)
                if step.keep:
                    assert step.lane not in kept[rank]
                    kept[rank][step.lane] = message
        banks = written
        inboxes = {
            (rank, number): posted[receive.peer, rank].popleft()
            for rank, own in enumerate(routes)
            for number, receive in enumerate(own.receives)
            if receive.stage == stage
        }
        assert not any(posted.values()), "a message was never received"
    return kept


def expected(pattern, topology, root, lanes, rank):
    everyone = range(topology.size)
    total = folded(everyone if topology.flat else [folded(island) for island in topology.islands])
    return {
        "all_reduce": dict.fromkeys(range(lanes), total),
        "reduce": dict.fromkeys(range(lanes if rank == root else 0), total),
        "reduce_scatter": {rank: total},
        "all_gather": {sender: sender for sender in everyone},
        "gather": {sender: sender for sender in everyone if rank == root},
        "broadcast": {0: root},
        "scatter": {rank: root},
        "all_to_all": dict(zip(arrival_lanes(rank, topology.size), everyone, strict=True)),
    }[pattern]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=12), st.integers(0, 11))
def test_any_placement(host_of_rank, root):
    topology = Topology(
        [[r for r, at in enumerate(host_of_rank) if at == host] for host in dict.fromkeys(host_of_rank)]
    )
    root %= topology.size
    for pattern, large, ordered in product(get_args(Pattern), (False, True), (False, True)):
        schedule = choose(pattern, topology, root, large, ordered)
        kept = play(schedule, topology)
        for rank, lanes in enumerate(kept):
            found = {lane: chunk for lane, (_, _, chunk) in lanes.items()}
            wanted = expected(pattern, topology, root, schedule.lanes, rank)
            if pattern in REDUCTIONS:
                assert all(form == RESULT for _, form, _ in lanes.values())
            if pattern in REDUCTIONS and not ordered:  # any order will do, if it is the same on all ranks
                assert found.keys() == wanted.keys()
                assert all(sorted(ranks_in(chunk)) == list(range(topology.size)) for chunk in found.values())
                assert pattern != "all_reduce" or lanes == kept[0]
            else:
                assert found == wanted, (pattern, large, rank)


def test_a_pair_can_swap_banks():
    """All that a tick reads must come before all that it writes, which no single step may therefore do both of."""
    pair = blocks(1, 2)
    for pattern, root, large, rank in product(get_args(Pattern), (0, 1), (False, True), (0, 1)):
        for step in route(choose(pattern, pair, root, large, True), pair, rank).steps:
            assert (step.slot, step.stage) in ((0, 0), (-1, 1))
            assert step.slot < 0 or step.sources == [(FROM_INPUT, 0)]


def traffic(schedule, topology):
    """Chunks that each rank sends to other hosts in a round, and the hosts that each host sends to."""
    sent, neighbours, unread = Counter(), defaultdict(set), Counter()
    island_of = topology.island_of
    for rank in range(topology.size):
        steps = schedule.steps(rank)
        assert sum(bool(step.to) for step in steps) <= schedule.width
        for step in steps:
            assert step.stage < schedule.stages
            for peer in step.to:
                unread[rank, peer] += step.stage + 1 + (step.lane << 16)
                if island_of[peer] != island_of[rank]:
                    sent[rank] += 1
                    neighbours[island_of[rank]].add(island_of[peer])
            for peer in step.sources:
                if peer != OWN_INPUT:
                    unread[peer, rank] -= step.stage + (step.lane << 16)
    assert not any(unread.values()), "sends and receives do not pair up"
    return [sent[rank] for rank in range(topology.size)], max(map(len, neighbours.values()))


@pytest.mark.parametrize(("hosts", "each"), [(2, 2), (3, 5), (32, 1), (16, 8)])
@pytest.mark.parametrize("ordered", [True, False])
def test_large_calls_send_the_least_between_hosts(hosts, each, ordered):
    """A lane is 1/P of the tensors, and must enter, or leave, every other host once."""
    topology, ring = blocks(hosts, each), not ordered and hosts > 2
    fold = hosts if ring else 1 + (each > 1)
    spread = hosts - 1 + (each > 1)
    for pattern, stages, crossings, peers in (
        ("all_gather", 1 + spread, 1, 1),
        ("reduce_scatter", 1 + fold, 1, 1 if ring else hosts - 1),
        ("all_reduce", 1 + fold + spread, 2, 1 if ring else hosts - 1),
    ):
        schedule = choose(pattern, topology, 0, True, ordered)
        assert (schedule.lanes, schedule.stages) == (topology.size, stages)
        assert traffic(schedule, topology) == ([crossings * (hosts - 1)] * topology.size, peers)


@pytest.mark.parametrize("ordered", [True, False])
def test_some_ranks_of_1024(ordered):
    topology = blocks(128, 8)
    schedule = choose("all_reduce", topology, 0, True, ordered)
    assert (schedule.lanes, schedule.stages) == (1024, 1 + (2 if ordered else 128) + 128)
    for rank in range(0, 1024, 93):
        own = route(schedule, topology, rank)
        assert sum(len(step.remote) for step in own.steps) == len(own.receives) == 2 * 127
        assert sum(step.keep for step in own.steps) == 1024
        assert (1 + max(step.slot for step in own.steps)) * 4096 <= bank_bytes(topology)


@pytest.mark.large
def test_every_rank_of_a_ring_of_1024():
    topology = blocks(128, 8)
    schedule = choose("all_reduce", topology, 0, True, False)
    assert traffic(schedule, topology) == ([2 * 127] * 1024, 1)


@pytest.mark.parametrize(("hosts", "each", "depth"), [(1024, 1, 10), (128, 8, 8)])
def test_trees_of_1024_ranks(hosts, each, depth):
    topology = blocks(hosts, each)
    schedule = choose("broadcast", topology, 77, True, True)
    sent, peers = traffic(schedule, topology)
    assert (schedule.stages, max(sent), sum(sent), peers) == (1 + depth, 2, hosts - 1, 2)
    assert all(lanes[0][2] == 77 for lanes in play(schedule, topology))

    schedule = choose("all_reduce", topology, 0, False, True)
    sent, _ = traffic(schedule, topology)
    assert (schedule.stages, max(sent), sum(sent)) == (2 + (each > 1) + depth, 3, 2 * (hosts - 1))
    assert all(ranks_in(lanes[0][2]) == list(range(1024)) for lanes in play(schedule, topology))


@pytest.mark.parametrize("size", [2, 8, 64, 1024])
def test_shared_memory_grows_with_the_ranks_and_not_their_square(size):
    topology = blocks(1, size)
    assert bank_bytes(topology) <= max(1 << 20, 4096 * size)
    for pattern, large in product(get_args(Pattern), (False, True)):
        assert bank_bytes(topology) // choose(pattern, topology, 0, large, True).width >= 4096
