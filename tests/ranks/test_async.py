import contextlib
import gc
import signal
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest
from support.data import values
from support.kinds import MIXED, assert_same, assert_untouched
from support.ranks import assert_still_works, model_of, wait_until

import distcomm as dc

pytestmark = pytest.mark.mpi


def test_every_call(world, kind):
    xs = [{"w": values((7, 3), seed=rank)} for rank in range(world.size)]
    rank, pending = model_of(world, kind.on_gpu), []
    for name in [name for name in vars(type(rank)) if callable(getattr(rank, name)) and not name.startswith("_")]:
        inputs = [[x] * world.size for x in xs] if name in ("all_to_all_list", "reduce_scatter_list") else xs
        expected = getattr(rank, name)(inputs)
        for out in (None, kind.poisoned(expected, MIXED)):
            work = getattr(world, name)(kind.make(inputs[world.rank], MIXED), out=out, async_op=True)
            pending.append((work, out, expected))
    for work, out, expected in reversed(pending):
        assert isinstance(work, dc.Work)
        result = work.wait()
        assert_same(result, expected)
        assert work.done() and work.wait() is result and (out is None or result is out)


def test_calls_without_tensors(world):
    works = [
        world.barrier(async_op=True),
        world.all_gather_object(world.rank, async_op=True),
        world.broadcast_object(world.rank, async_op=True),
        world.sendrecv(5, world.rank, world.rank, async_op=True),
    ]
    assert [work.wait() for work in works] == [None, list(range(world.size)), 0, 5]


def test_it_returns_before_the_peers_arrive(world, last, shared_folder):
    if world.rank == last:
        wait_until(lambda: len(list(shared_folder.iterdir())) == last)
    work = world.all_gather(np.ones(world.rank), async_op=True)
    if world.rank != last:
        assert not work.done()
        (shared_folder / str(world.rank)).touch()
    wait_until(work.done)
    assert len(work.wait()) == sum(range(world.size))


@pytest.mark.parametrize("bound", [False, True], ids=["call", "bound step"])
@pytest.mark.parametrize("length", [100, 1_000_000])
def test_a_repeated_call_returns_before_the_peers_arrive(world, last, shared_folder, length, bound):
    x, out = np.ones(length), np.zeros(length)
    call = dc.Pipeline(world).all_reduce().bind(x, out=out) if bound else partial(world.all_reduce, x, out=out)
    for turn in range(1, 30):
        x[:] = turn
        assert call(async_op=True).wait() is out and (out == turn * world.size).all()
    x[:] = -1
    if world.rank == last:
        wait_until(lambda: len(list(shared_folder.iterdir())) == last)
    work = call(async_op=True)
    if world.rank != last:
        assert not work.done()
        (shared_folder / str(world.rank)).touch()
    assert (work.wait() == -world.size).all()


@pytest.mark.parametrize("length", [100, 1_000_000])
def test_a_repeated_call_may_meet_another_one(world, last, length):
    x = np.ones(length)
    for turn in range(20):
        longer = (turn % 4 == 3) * (length // 2)
        own = np.ones(length + longer) if world.rank == last else x
        assert len(world.all_gather(own, async_op=True).wait()) == length * world.size + longer
        assert world.all_reduce(x, async_op=True).wait()[-1] == world.size
        work = world.all_reduce(x, "max" if world.rank == last else "sum", async_op=True)
        with pytest.raises(dc.MismatchError) if last else contextlib.nullcontext():
            work.wait()


@pytest.mark.parametrize("given", [False, True], ids=["new results", "out"])
def test_a_blocking_step_behind_one_that_was_refused(world, last, given):
    """A new layout on one rank makes the header round fail, which the async step may have had on this thread."""
    x = np.ones(100)
    step = dc.Pipeline(world).all_reduce().bind(x, out=np.zeros(100) if given else None)
    for stride in range(2, 12):
        step()
        if world.rank == last:
            results = [world.all_reduce(np.ones(100 * stride)[::stride]), step()]
        else:
            work = step(async_op=True)
            results = [step(), work.wait()]
        assert_same(results, [x * world.size] * 2)


def test_a_short_call_is_not_done_before_an_earlier_one(world, monkeypatch):
    finish, x, moved = dc.Work._finish, np.ones(10), threading.Event()

    def late_finish(work, *result, **error):
        if threading.current_thread() is not threading.main_thread():
            moved.set()
            time.sleep(0.05)
        finish(work, *result, **error)

    world.all_reduce(x)
    monkeypatch.setattr(dc.Work, "_finish", late_finish)
    earlier = world.all_gather_object(0, async_op=True)
    assert moved.wait(60)
    world.all_reduce(x, async_op=True).wait()
    assert earlier.done()


def test_a_wait_for_a_late_rank_may_be_interrupted(world, last, shared_folder):
    def interrupt(*_):
        raise TimeoutError

    x = np.ones(1_000_000)
    world.all_reduce(x)
    if world.rank == last:
        wait_until(lambda: len(list(shared_folder.iterdir())) == last)
        work = world.all_reduce(x, async_op=True)
    else:
        before = signal.signal(signal.SIGUSR2, interrupt)
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR2]).start()
        work = world.all_reduce(x, async_op=True)
        with pytest.raises(TimeoutError):
            work.wait()
        signal.signal(signal.SIGUSR2, before)
        (shared_folder / str(world.rank)).touch()
    assert work.wait()[-1] == world.size


def test_it_advances_while_the_caller_sleeps(world, device_kind, last, shared_folder):
    x = device_kind.make(np.ones(1_000_000))
    work = world.all_reduce(x, async_op=True)
    if world.rank == last:
        assert_same(work.wait(), np.full(1_000_000, float(world.size)))
        (shared_folder / "finished").touch()
    wait_until((shared_folder / "finished").exists)
    assert_same(work.wait(), np.full(1_000_000, float(world.size)))


def test_collectives_complete_in_the_order_issued(world):
    works = [world.all_reduce(np.full(n, n), async_op=True) for n in (500_000, 1, 200_000, 2)]
    works[2].wait()
    assert works[0].done() and works[1].done()
    assert world.all_reduce(1) == world.size
    assert works[3].done()
    assert [work.wait()[0] // world.size for work in works] == [500_000, 1, 200_000, 2]


def test_one_rank_may_block_while_others_do_not(world):
    for turn in range(20):
        blocking = (world.rank + turn) % 3 == 0
        result = world.all_reduce(turn, async_op=not blocking)
        assert (result if blocking else result.wait()) == turn * world.size


def test_groups_advance_independently(world):
    with dc.init() as other:
        groups = (world, other) if world.rank % 2 else (other, world)
        works = [group.all_reduce(np.ones(200_000), async_op=True) for group in groups]
        assert [work.wait()[-1] for work in works] == [world.size] * 2


def test_a_temporary_freed_in_flight(world, kind):
    xs = [values((200_000,), seed=rank) for rank in range(world.size)]
    time.sleep(0.05 * (world.rank == 1))  # Keeps the others' calls in flight.
    container = [kind.make(xs[world.rank])]
    work = world.all_reduce(container, async_op=True)
    container.clear()
    gc.collect(0)
    others = [kind.poisoned(xs[0]) for _ in range(3)]
    assert_same(work.wait(), [model_of(world, kind.on_gpu).all_reduce(xs)])
    assert_untouched(others)


def test_a_dropped_work_still_runs_and_then_frees_its_tensors(world):
    x, out = np.ones(100_000), np.zeros(100_000)
    watched = weakref.ref(x)
    world.all_reduce(x, out=out, async_op=True)
    del x
    world.barrier()
    assert (out == world.size).all()
    wait_until(lambda: gc.collect() >= 0 and watched() is None)


def test_errors_surface_at_wait_as_often_as_asked(world, host, last):
    out = host.poisoned(np.ones(3 + (world.rank == last)))
    bad = world.all_reduce(np.ones(3), "summ" if world.rank == last else "sum", async_op=True)
    mismatched = world.all_reduce(np.ones(len(out)), out=out, async_op=True)
    good = world.all_reduce(1, async_op=True)
    assert good.wait() == world.size
    for work, error in ((bad, ValueError if world.rank == last else dc.PeerError), (mismatched, dc.MismatchError)) * 2:
        assert work.done()
        with pytest.raises(error):
            work.wait()
    assert_untouched(out)
    assert_still_works(world)


@pytest.mark.parametrize("how", ["collective", "two collectives", "sendrecv"])
def test_containers_may_change_after_the_call(world, how):
    call, times = {
        "collective": (world.all_reduce, world.size),
        "two collectives": (dc.Pipeline(world).broadcast().all_reduce(), world.size),
        "sendrecv": (lambda x, **rest: world.sendrecv(x, world.rank, world.rank, **rest), 1),
    }[how]
    time.sleep(0.05 * world.rank)
    world.barrier(async_op=True)
    a, b = np.zeros(2), np.zeros(2)
    x, out = {"a": np.ones(2), "b": np.full(2, 10.0)}, {"a": a, "b": b}
    work = call(x, out=out, async_op=True)
    x.clear()
    out.clear()
    assert work.wait() is out
    assert (a.tolist(), b.tolist()) == ([times] * 2, [10 * times] * 2)


@pytest.mark.parametrize("call", ["collective", "message"])
def test_a_tensor_that_is_given_other_storage_before_wait(world, last, torch_kind, call):
    """The call keeps the old storage, and goes on using it."""
    x, out = (tensor.clone() for tensor in torch_kind.make([values((100_000,)), np.zeros(100_000, "float32")]))
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    start = partial(world.all_reduce, x, "max") if call == "collective" else partial(world.sendrecv, x, after, before)
    start(out=out)
    with world.split(0) as side:
        if world.rank == last:
            side.barrier()
        work = start(out=out, async_op=True)
        if world.rank != last:
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, out)]
            x.data, out.data = x.new_zeros(100_000), out.new_zeros(100_000)
            gc.collect()
            alive = [storage() is not None for storage in storages]
            pending = not work.done()
            side.barrier()
            # The half of a `sendrecv` that sends may have finished.
            assert not pending or (alive[1] and (alive[0] or call == "message"))
        result = work.wait()
    if world.rank == last:
        assert_same(result, values((100_000,)))
