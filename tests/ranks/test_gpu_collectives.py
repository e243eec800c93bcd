"""What only a GPU shows: stream order, devices, and running out of memory."""

import contextlib

import numpy as np
import pytest
from support.data import values
from support.kinds import assert_same, to_host
from support.memory import MIB
from support.ranks import assert_still_works, model_of
from support.streams import keep_busy, made_current, user_stream

import distcomm as dc

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]


@pytest.mark.parametrize("mode", ["blocking", "async", "bound"])
@pytest.mark.parametrize("length", [300_001, 800_001])
def test_stream_race(world, gpu_kind, mode, length):
    """A slow kernel delays the write of the input; the input is overwritten, and the result read, straight after."""
    turns = [[values((length,), seed=(turn, rank)) for rank in range(world.size)] for turn in range(6)]
    with user_stream(gpu_kind) as stream:
        sources = gpu_kind.make([xs[world.rank] for xs in turns])
        x, out, *copies = gpu_kind.poisoned([turns[0][0]] * (2 + len(turns)))
        call = {
            "blocking": lambda: world.all_reduce(x, out=out),
            "async": lambda: world.all_reduce(x, out=out, async_op=True).wait(),
            "bound": dc.Pipeline(world).all_reduce().bind(x, out=out),
        }[mode]
        for turn, (source, copy) in enumerate(zip(sources, copies, strict=True)):
            keep_busy(stream, 10 * (turn % world.size == world.rank))
            x[...] = source
            call()
            x[...] = 0
            copy[...] = out
        assert_same(copies, [model_of(world, on_gpu=True).all_reduce(xs) for xs in turns])


def test_wait_orders_the_stream_that_is_current_then(world, gpu_kind):
    xs = [values((300_001,), seed=rank) for rank in range(world.size)]
    x, source = gpu_kind.poisoned(xs[0]), gpu_kind.make(xs[world.rank])
    with user_stream(gpu_kind) as first, user_stream(gpu_kind):
        with made_current(gpu_kind, first):
            keep_busy(first, 30)
            x[...] = source
            work = world.all_gather(x, async_op=True)
        assert_same(work.wait(), np.concatenate(xs))


def test_a_send_follows_the_stream(world, gpu_kind):
    before = (world.rank - 1) % world.size
    with user_stream(gpu_kind) as stream:
        x, source = gpu_kind.poisoned(values((1000,))), gpu_kind.make(values((1000,), seed=world.rank))
        keep_busy(stream, 30)
        x[...] = source
        assert_same(world.sendrecv(x, (world.rank + 1) % world.size, before), values((1000,), seed=before))


def test_the_current_device_and_stream_are_left_alone(world, gpu_kind):
    import cupy

    with user_stream(gpu_kind):
        before = cupy.cuda.get_device_id(), cupy.cuda.get_current_stream().ptr
        world.all_reduce(gpu_kind.make(values((3,))))
        world.all_reduce(gpu_kind.make(values((3,))), async_op=True).wait()
        assert (cupy.cuda.get_device_id(), cupy.cuda.get_current_stream().ptr) == before


def test_a_stream_that_was_chosen_for_good_stays_current(world, gpu_kind):
    import cupy

    x, stream = gpu_kind.make(values((3,))), cupy.cuda.Stream().use()
    try:
        dc.Pipeline(world).all_reduce().bind(x)(async_op=True).wait()
        world.sendrecv(dc.concat([x, x]), world.rank, world.rank)
        assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


def test_one_rank_has_its_tensor_on_the_host(world, gpu_kind, last):
    with pytest.raises(dc.MismatchError):
        world.all_reduce(values((3,)) if world.rank == last else gpu_kind.make(values((3,))))
    assert_still_works(world)


@pytest.mark.parametrize("length", [100, 800_001])
def test_a_repeated_call_writes_nothing_if_another_rank_differs(world, gpu_kind, last, length):
    xs = [values((length,), seed=rank) for rank in range(world.size)]
    x, out, untouched = gpu_kind.make(xs[world.rank]), *gpu_kind.poisoned([xs[0]] * 2)
    for op in ("sum", "max", "sum"):
        world.all_reduce(x, op, out=gpu_kind.poisoned(xs[0]))
    with pytest.raises(dc.MismatchError):
        world.all_reduce(x, "max" if world.rank == last else "sum", out=out)
    assert_same(out, to_host(untouched))
    assert_same(world.all_reduce(x, out=out), model_of(world, on_gpu=True).all_reduce(xs))


@contextlib.contextmanager
def no_memory_left(kind):
    """Caps this process's allocator, and so takes nothing from the ranks that share the GPU."""
    if kind.name == "cupy":
        import cupy

        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()
        pool.set_limit(size=pool.total_bytes() + MIB)
        yield
        pool.set_limit(size=0)
    else:
        import torch

        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1e-6)
        yield
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_one_rank_runs_out_of_memory(world, gpu_kind):
    small = gpu_kind.make(np.ones(3, "float32"))
    vast = gpu_kind.make(np.broadcast_to(np.float32(1), (2**28,)))
    world.all_reduce(small)
    with no_memory_left(gpu_kind) if world.rank == 0 else contextlib.nullcontext(), pytest.raises(Exception) as caught:
        world.all_reduce(vast)
    assert "memory" in str(caught.value).lower() and isinstance(caught.value, dc.PeerError) == (world.rank != 0)
    assert_same(world.all_reduce(small), np.full(3, world.size, "float32"))
