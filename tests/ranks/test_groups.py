"""Making, splitting and closing groups, and using several at once."""

import gc
import json
import os
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.data import values
from support.kinds import assert_same
from support.memory import handles
from support.ranks import assert_still_works, check_call, host_of_world_rank

import distcomm as dc
from distcomm.runtime.members import open_members

pytestmark = pytest.mark.mpi


@pytest.fixture
def mpi():
    from mpi4py import MPI

    return MPI


def assert_members(group, members, world):
    hosts = host_of_world_rank()
    local = [member for member in members if hosts[member] == hosts[world.rank]]
    assert (list(group.ranks), group.rank, group.size) == (members, members.index(world.rank), len(members))
    assert (group.local_rank, group.local_size) == (local.index(world.rank), len(local))
    assert group.all_gather(world.rank, stack=True).tolist() == members


def test_the_world(world, mpi):
    assert world.rank == mpi.COMM_WORLD.rank
    assert_members(world, list(range(mpi.COMM_WORLD.size)), world)


def test_barrier_waits_for_every_rank(world, shared_folder):
    time.sleep(0.02 * world.rank)
    (shared_folder / str(world.rank)).touch()
    assert world.barrier() is None
    assert len(os.listdir(shared_folder)) == world.size


def test_any_intracommunicator(world, mpi):
    comm = mpi.COMM_WORLD.Split(world.rank % 2, -world.rank)
    with dc.init(comm) as group, dc.init(mpi.COMM_SELF) as alone:
        comm.Free()
        assert_members(group, list(range(world.rank % 2, world.size, 2))[::-1], world)
        assert_members(alone, [world.rank], world)


def test_split(world, device_kind):
    with world.split(world.rank % 2) as half, world.split(7, key=-world.rank) as backwards:
        assert_members(half, list(range(world.rank % 2, world.size, 2)), world)
        assert_members(backwards, list(range(world.size))[::-1], world)
        for group in (half, backwards):
            check_call(group, device_kind, "all_reduce", lambda rank: values((1000,), seed=rank))
            assert group.broadcast(world.rank, root=0) == group.ranks[0]
            before = (group.rank - 1) % group.size
            assert group.sendrecv(world.rank, (group.rank + 1) % group.size, before) == group.ranks[before]
        with backwards.split(backwards.rank // 2, key=0) as pair:
            assert_members(pair, list(backwards.ranks)[backwards.rank // 2 * 2 :][:2], world)


def test_no_color_gives_none(world):
    assert world.split(None) is None
    group = world.split(0 if world.rank else None)
    assert (group is None) == (world.rank == 0)
    if group is not None:
        with group:
            assert_members(group, list(range(1, world.size)), world)


def test_a_group_outlives_its_parent(world):
    with dc.init() as parent:
        child = parent.split(0)
    with child:
        assert_still_works(child)


def test_traffic_never_mixes_with_the_callers_own(world, mpi):
    comm, inbox = mpi.COMM_WORLD, np.zeros(1, int)
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    request = comm.Irecv(inbox, mpi.ANY_SOURCE, mpi.ANY_TAG)
    with dc.init() as other:
        work = world.send(1, after, async_op=True)
        assert other.sendrecv(2, after, before) == 2
        assert world.recv(before) == 1
        work.wait()
        assert_still_works(other)
    stolen = request.Test()
    world.barrier()
    comm.Send(np.array([42]), after)
    request.Wait()
    assert not stolen and inbox[0] == 42


def test_close_is_repeatable_and_final(world):
    with dc.init() as group:
        group.close()
    for call in (group.barrier, lambda: group.all_reduce(1), lambda: group.split(0), lambda: group.recv(0)):
        with pytest.raises((dc.DistcommError, ValueError), match="closed"):
            call()


def test_close_never_waits_for_peers(world):
    group = dc.init()
    for turn in range(world.size):
        if world.rank == turn:
            group.close()
        world.barrier()


@pytest.mark.parametrize("call", ["barrier", "all_reduce", "split", "async"])
def test_a_rank_closes_while_others_call(world, last, call):
    with dc.init() as group:
        calls = {
            "barrier": group.barrier,
            "all_reduce": lambda: group.all_reduce(np.ones(500_000)),
            "split": lambda: group.split(0),
            "async": lambda: group.all_gather(np.ones(1), async_op=True).wait(),
        }
        if world.rank == last:
            group.close()
        else:
            for attempt in (calls[call], group.barrier):
                with pytest.raises(dc.PeerError, match=f"rank {last}"):
                    attempt()
        world.barrier()


@pytest.mark.parametrize("call", ["recv", "send"])
def test_a_rank_closes_instead_of_answering(world, last, call):
    with dc.init() as group:
        if world.rank == last:
            group.close()
        elif world.rank == 0:
            with pytest.raises(dc.PeerError, match=f"rank {last}"):
                group.recv(last) if call == "recv" else group.send(np.ones(8_000_000), last)
        world.barrier()


def test_closing_straight_after_a_call_does_not_fail_slower_ranks(world):
    x = values((300_000,))
    for root in range(world.size):
        with dc.init() as group:
            assert_same(group.broadcast(x, root), x)


def test_settings_that_conflict(world, last):
    for name, ours, theirs in (
        ("transport", "auto", "mpi"),
        ("ordered", True, False),
        ("gpu_transport", "auto", "host"),
    ):
        with pytest.raises(dc.MismatchError, match=name):
            dc.init(**{name: theirs if world.rank == last else ours})
    with pytest.raises(ValueError if world.rank == last else dc.PeerError, match="timeout"):
        dc.init(timeout=-1 if world.rank == last else 60)


def test_shm_needs_one_host(world):
    if world.local_size == world.size:
        with dc.init(transport="shm") as group:
            assert_still_works(group)
    else:
        with pytest.raises((ValueError, dc.DistcommError), match="host"):
            dc.init(transport="shm")


def test_threads_with_a_group_each(world, device_kind):
    """Ranks are late in opposite threads, so a lock held across a wait would deadlock them."""

    def work(index, group):
        time.sleep(0.05 * ((world.rank + index) % 2))
        x = device_kind.make(np.full(50_000, index + 1))
        for _ in range(10):
            assert_same(group.all_reduce(x), np.full(50_000, (index + 1) * world.size))

    with dc.init() as first, dc.init() as second:
        for group in (first, second):
            group.all_reduce(device_kind.make(np.ones(1)))
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(2), (first, second)))


def test_groups_leak_nothing(world):
    def cycle(count):
        for _ in range(count):
            with dc.init() as group, group.split(0) as child:
                assert child.all_reduce(1, async_op=True).wait() == group.all_reduce(1)
        world.barrier()
        return np.array(handles())

    before = cycle(3)
    assert (cycle(12) - before <= 4).all()


def test_a_closed_group_is_collected(world):
    with dc.init() as group:
        group.all_reduce(np.ones(3))
        member = weakref.ref(group._calls.member)
    del group
    for _ in range(2):  # opening a group frees those that all ranks have left
        world.barrier()
        dc.init().close()
    gc.collect()
    assert member() is None


def test_trace(world, shared_folder):
    """A group that `split` makes has the same settings, so it is traced too."""
    folder, x = shared_folder / "new folder", np.ones(1000, "float32")
    with dc.init(trace=folder) as group, group.split(0, key=-world.rank) as child:
        group.barrier()
        time.sleep(0.1 * (world.rank == 0))
        group.all_reduce(x)
        child.all_gather(x, async_op=True).wait()
    world.barrier()
    (path,) = folder.iterdir()
    trace = json.loads(path.read_text())
    events = [event for event in (trace["traceEvents"] if isinstance(trace, dict) else trace) if event.get("ph") == "X"]
    mine = {event["name"]: event for event in events if event["pid"] == world.rank}
    assert {event["pid"] for event in events} == set(range(world.size))
    assert {"barrier", "all_reduce", "all_gather"} <= set(mine)
    call = mine["all_reduce"]
    assert call["args"]["bytes"] == x.nbytes and call["args"]["transport"]
    assert call["ts"] > mine["barrier"]["ts"] and 0 <= call["args"]["waited_us"] <= call["dur"]
    waits = {event["pid"]: event["args"]["waited_us"] for event in events if event["name"] == "all_reduce"}
    assert world.size == 1 or max(waits.values()) > waits[0]


def test_groups_that_are_dropped_are_closed(world):
    """A pipeline, a bound step or a call that is under way keeps its group open."""
    x = np.ones(2)
    pipeline, step = dc.Pipeline(world.split(0)).all_reduce(), dc.Pipeline(world.split(0)).all_reduce().bind(x)
    pending = world.split(0)
    received = pending.recv(world.rank, async_op=True)
    before = len(open_members())
    for _ in range(20):
        world.split(0).barrier(async_op=True).wait()
    assert len(open_members()) <= before + 3
    pending.send(1, world.rank)
    assert pipeline(x)[0] == step()[0] == world.size and received.wait() == 1


def test_shared_memory_on_a_python_without_memfd_create(world, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with warnings.catch_warnings(action="error"), world.split(0) as group:
        assert_still_works(group)


def test_a_trace_folder_that_goes_away(world, tmp_path):
    with dc.init(trace=tmp_path / "trace") as group:
        (tmp_path / "trace").rmdir()
        (tmp_path / "trace").touch()
        with pytest.warns(RuntimeWarning, match="missing from the trace"):
            for _ in range(10_001):
                assert group.sendrecv(1, group.rank, group.rank) == 1
        assert_still_works(group)
