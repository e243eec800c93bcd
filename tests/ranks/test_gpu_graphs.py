"""Collectives in CUDA graphs, captured by CuPy and by PyTorch."""

import gc
import os
import weakref

import numpy as np
import pytest
from support.data import values
from support.kinds import assert_same
from support.ranks import assert_still_works, model_of, wait_until
from support.streams import captured

import distcomm as dc

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]


def tree(turn, rank, count):
    return [values((12 * (at + 1), 3), seed=(turn, rank, at)) for at in range(count)]


def refill(kind, tensors, fresh):
    for tensor, source in zip(tensors, kind.make(fresh), strict=True):
        tensor[...] = source


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("way", ["plain", "warmed up", "async", "bound", "bound async"])
def test_replays_between_plain_calls(world, gpu_kind, queued, way, count):
    """Unless it is warmed up or bound, the capture is the group's first use of the GPU."""
    model = model_of(world, on_gpu=True)
    x, out = (gpu_kind.poisoned(tree(0, 0, count)) for _ in range(2))
    shards = gpu_kind.poisoned(model.reduce_scatter([tree(0, 0, count)] * world.size))
    step = dc.Pipeline(world).reduce_scatter().all_gather().bind(x, out=out) if "bound" in way else None

    def job():
        if step:
            step(async_op=True).wait() if "async" in way else step()
        elif way == "async":
            world.reduce_scatter(x, out=shards, async_op=True)
            world.all_gather(shards, out=out, async_op=True).wait()
        else:
            world.all_gather(world.reduce_scatter(x, out=shards), out=out)

    if way == "warmed up":
        job()
    replay = captured(gpu_kind, job)
    for turn in range(1, 5):
        xs = [tree(turn, rank, count) for rank in range(world.size)]
        refill(gpu_kind, x, xs[world.rank])
        plain = [world.all_reduce(x) for _ in range(turn % 3)]
        for _ in range(turn):
            replay()
        assert_same([out, *plain], [model.all_reduce(xs)] * (1 + len(plain)))


def test_a_graph_keeps_its_tables_when_their_plans_are_dropped(world, gpu_kind, queued):
    x, out = gpu_kind.make(tree(0, 0, 2)), gpu_kind.poisoned(values((36, 3)))
    replay = captured(gpu_kind, lambda: world.all_reduce(dc.concat(x, out=out), "max", out=out))
    for rows in range(600):
        world.all_reduce({rows: dc.concat([x[0][: rows % 12], x[1][: rows // 25]], axis=None)[: rows % 2]})
    refill(gpu_kind, x, tree(1, 0, 2))
    replay()
    assert_same(out, np.concatenate(tree(1, 0, 2)))


def test_a_graph_keeps_its_group_until_it_is_dropped(world, queued):
    import cupy
    from support.kinds import KINDS

    x, groups = cupy.ones(5), [world.split(0)]
    calls = weakref.ref(groups[0]._calls)
    replay = captured(KINDS["cupy"](), lambda: groups.pop().all_reduce(x, out=x))
    gc.collect()
    world.split(0).close()  # This closes the groups that have been dropped.
    replay()
    assert x.tolist() == [world.size] * 5
    world.all_reduce(x, "max", out=x)
    world.all_reduce(x, "max", out=x)
    del replay

    def is_freed():
        world.all_reduce(x, "max", out=x) if world.size > 1 else world.all_reduce(x)
        gc.collect()
        return world.all_reduce(calls() is None, "min")

    wait_until(is_freed)


def test_ranks_are_compared_at_capture(world, gpu_kind, queued, last):
    x = gpu_kind.make(values((6,)))
    world.all_reduce(x, out=x)

    def differs():
        with pytest.raises(dc.MismatchError):
            world.all_reduce(x, "max" if world.rank == last else "sum", out=x)

    def only_some_capture():
        with pytest.raises(dc.DistcommError, match="graph captures it on rank"):
            world.all_reduce(x, out=x)

    captured(gpu_kind, differs)
    only_some_capture() if world.rank == last else captured(gpu_kind, only_some_capture)
    assert_still_works(world)


def test_what_cannot_be_captured_is_refused(world, gpu_kind):
    x = gpu_kind.make(values((6,)))

    def job():
        with pytest.raises(ValueError, match="host tensors or Python numbers"):
            world.all_reduce([x, 1.0])
        with pytest.raises(ValueError, match="host tensors or Python numbers"):
            dc.tile([x, np.ones(2)], 2)
        with pytest.raises(ValueError, match="cannot capture a message"):
            world.send(x, world.rank)
        if os.environ.get("DISTCOMM_GPU_TRANSPORT") == "host":
            with pytest.raises(ValueError, match="'host' waits for the data"):
                world.all_reduce(x, out=x)

    captured(gpu_kind, job)
    assert_same(world.all_reduce(x, "max"), values((6,)))
