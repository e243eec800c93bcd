"""GPU calls are only queued: the host runs ahead, and streams keep everything in order.

The tests that stall a stream make their calls once before, since loading a kernel or a transport can wait for the GPU.
"""

import os
import random
import time
from collections import deque

import numpy as np
import pytest
from support.data import values
from support.kinds import assert_same
from support.ranks import model_of, wait_until
from support.streams import captured, default_stream, keep_busy, made_current, stalled, user_stream

import distcomm as dc

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]


@pytest.mark.parametrize("mode", ["blocking", "async", "bound", "new results", "new shapes"])
def test_a_collective_does_not_wait_for_the_gpu(world, gpu_kind, queued, mode):
    xs = [values((5000,), seed=rank) for rank in range(world.size)]
    expected = model_of(world, on_gpu=True).all_reduce(xs)
    with user_stream(gpu_kind) as stream:
        x, source, out = gpu_kind.poisoned(xs[0]), gpu_kind.make(xs[world.rank]), gpu_kind.poisoned(xs[0])
        lengths, step = iter(range(4000, 5000)), dc.Pipeline(world).all_reduce().bind(x, out=out)
        call = {
            "blocking": lambda: world.all_reduce(x, out=out),
            "async": lambda: world.all_reduce(x, out=out, async_op=True).wait(),
            "bound": step,
            "new results": lambda: world.all_reduce(x),
            "new shapes": lambda: world.all_reduce(x[: next(lengths)]),
        }[mode]
        out[...] = source
        call()
        with stalled(stream):
            x[...] = source
            results = [call() for _ in range(10)]
        assert_same(results, [expected[: len(result)] for result in results])


def test_done_says_whether_the_gpu_has_finished(world, gpu_kind, queued):
    with user_stream(gpu_kind) as stream:
        x = gpu_kind.make(np.ones(9, "float32"))
        world.all_gather(x, async_op=True).wait()
        with stalled(stream):
            work = world.all_gather(x, async_op=True)
            result = work.wait()
            assert not work.done()
        wait_until(work.done)
        assert_same(result, np.ones(9 * world.size, "float32"))


def test_an_async_shard_orders_the_stream_that_waits(world, gpu_kind):
    whole = values((12 * world.size,))
    x, source = gpu_kind.poisoned(whole), gpu_kind.make(whole)
    with user_stream(gpu_kind) as first, user_stream(gpu_kind):
        for milliseconds in (0, 50):
            with made_current(gpu_kind, first):
                keep_busy(first, milliseconds)
                x[...] = source * milliseconds
                work = world.shard(x, async_op=True)
            assert_same(work.wait(), whole.reshape(-1, 12)[world.rank] * milliseconds)


def test_a_message_through_the_host_does_not_wait_for_a_later_one(world, gpu_kind, last):
    """The later one's stream may be waiting for the receiver of the first."""
    x = [gpu_kind.make(values((3_000_000,))), 1]
    world.sendrecv(x, world.rank, world.rank)
    with user_stream(gpu_kind) as stream:
        if world.rank == 0:
            first = world.send(x, last, async_op=True)
            time.sleep(0.1)
            with stalled(stream):
                later = world.send(x, last, tag=1, async_op=True)
                world.barrier()
                first.wait()
            later.wait()
        else:
            world.barrier()
        if world.rank == last:
            assert_same([world.recv(0, tag)[0] for tag in (0, 1)], [values((3_000_000,))] * 2)


def test_a_receiver_hears_of_a_sender_that_closes_while_its_gpu_is_busy(world, gpu_kind, queued, last):
    x = gpu_kind.make(values((9,)))
    with user_stream(gpu_kind) as stream, dc.init(timeout=15) as group:
        group.all_reduce(x)
        with stalled(stream):
            group.all_reduce(x)
            if world.rank == last:
                with pytest.raises(dc.PeerError, match="closed the group"):
                    group.recv(0)
            group.close()
            world.barrier()


def test_a_transport_that_one_rank_cannot_connect_is_passed_over(world, gpu_kind, queued, last, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no peer access")

    if os.environ.get("DISTCOMM_GPU_TRANSPORT") == "nccl":
        pytest.skip("NCCL's own start waits for all ranks")
    if world.rank == last:
        monkeypatch.setattr("distcomm.gpu.links.ipc.IpcLink.connect", refuse)
    x, before = gpu_kind.make(values((99,), seed=world.rank)), (world.rank - 1) % world.size
    for _ in range(2):
        assert_same(world.sendrecv(x, (world.rank + 1) % world.size, before), values((99,), seed=before))
    with dc.init(gpu_transport="auto") as group:
        assert_same(group.broadcast(x), values((99,), seed=0))


def test_an_async_call_waits_for_no_rank(world, gpu_kind, last):
    x = gpu_kind.make(np.ones(9, "float32"))
    if world.rank == last:
        world.recv(0)
    work = world.all_reduce(x, async_op=True)
    if world.rank == 0:
        world.send(None, last)
    assert_same(work.wait(), np.full(9, world.size, "float32"))


@pytest.mark.parametrize("after_a_collective", [False, True])
@pytest.mark.parametrize("length", [5, 17_000_001])
def test_a_message_does_not_wait_for_the_gpu(world, gpu_kind, queued, last, length, after_a_collective):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    with user_stream(gpu_kind) as stream:
        base = np.arange(length, dtype="int32")
        x, source = gpu_kind.make([base * 0, base + world.rank])
        if after_a_collective:
            world.all_reduce(x[:1])
        x[...] = x[::1] + 0
        world.barrier()
        world.sendrecv(x, after, before)
        with stalled(stream):
            x[...] = source
            world.barrier()
            results = [world.sendrecv(x, after, before), world.sendrecv(x, after, before, async_op=True).wait()]
        assert_same(results, [base + before] * 2)


def test_short_messages_need_not_wait_for_their_receivers(world, gpu_kind, last):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    world.send(gpu_kind.make(values((99,), seed=world.rank)), after)
    assert_same(world.recv(before), values((99,), seed=before))


@pytest.mark.parametrize("used_on", [user_stream, default_stream])
@pytest.mark.parametrize("call", ["blocking", "bound", "async", "never waited for", "send"])
def test_inputs_of_another_stream_that_are_dropped_at_once(world, gpu_kind, queued, call, used_on):
    """Their allocator would give the memory to the next tensor of that stream."""
    if call == "send" and world.size == 1:
        pytest.skip("needs two ranks")
    ones = np.ones(3000, "float32")
    source, out = gpu_kind.make(ones), gpu_kind.poisoned(ones)
    with user_stream(gpu_kind) as maker, used_on(gpu_kind) as user:
        for milliseconds in (0, 0, 100):
            with made_current(gpu_kind, maker):
                x = source * 1
            maker.synchronize()
            step = dc.Pipeline(world).all_reduce("min").bind(x, out=out) if call == "bound" else None
            keep_busy(user, milliseconds)
            if call == "bound":
                step()
                del step
            elif call == "send":
                world.sendrecv(x, (world.rank + 1) % world.size, (world.rank - 1) % world.size, out=out)
            else:
                work = world.all_reduce(x, "min", out=out, async_op=call != "blocking")
                work.wait() if call == "async" else world.barrier()
            del x
            with made_current(gpu_kind, maker):
                overwriting = [source * 0 for _ in range(4)]
            wait_until(work.done if call == "never waited for" else lambda: True)
            maker.synchronize()
            assert_same([out, overwriting[0]], [ones, ones * 0])


def test_a_group_of_one_launches_nothing_in_place(world):
    import cupy

    x, y = [cupy.ones(100), cupy.ones((4, 5))], [cupy.ones(100), cupy.ones((4, 5))]

    def graph_of(call, out):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            call(x, out=out)
            return stream.end_capture().debug_dot_str()

    with world.split(world.rank) as alone:
        for call in (alone.all_reduce, alone.reduce_scatter, alone.all_gather, alone.broadcast, alone.all_to_all):
            if os.environ.get("DISTCOMM_GPU_TRANSPORT") == "host":
                pytest.skip("this transport cannot be captured")
            assert "distcomm_copy" in graph_of(call, y)
            assert "distcomm" not in graph_of(call, x)


class Storm:
    """Random calls of two groups, on random streams. The ranks share `program`, but each has its own `luck`."""

    def __init__(self, world, other, kind, streams, seed):
        self.groups, self.kind, self.streams = [world, other], kind, streams
        self.rank, self.size = world.rank, world.size
        self.program, self.luck = random.Random(seed), random.Random(f"{seed} {world.rank}")
        self.base = kind.make(np.arange(300_000, dtype="float32") % 251)
        self.pending, self.faults, self.graphs = deque(), [], []
        if os.environ.get("DISTCOMM_GPU_TRANSPORT") != "host":
            self.graphs = [self.capture(group) for group in self.groups]

    def capture(self, group):
        x, middle, out = (self.base * 0 for _ in range(3))

        def job():
            group.all_reduce(x, out=middle)
            group.broadcast(middle, self.size - 1, out=out, async_op=True).wait()

        return x, out, captured(self.kind, job), self.luck.choice(self.streams), middle

    def on_some_stream(self, stream=None):
        stream = stream or self.luck.choice(self.streams)
        keep_busy(stream, self.luck.choice([0, 0, 0, 1, 3]))
        return stream, made_current(self.kind, stream)

    def call(self, group, name, length, shift, async_op):
        """Rank r has `base + shift + r`."""
        size, rank, base = self.size, self.rank, self.base[:length]
        maker, made = self.on_some_stream()
        with made:
            x = base + (shift + rank)
        caller, calling = self.on_some_stream()
        caller.wait_event(maker.record())
        total, share = lambda: (base + shift) * size + size * (size - 1) // 2, length // size
        arguments, expected = {
            "all_reduce": ((), total),
            "reduce_scatter": ((), lambda: total()[rank * share : (rank + 1) * share]),
            "broadcast": ((shift % size,), lambda: base + (shift + shift % size)),
            "sendrecv": (((rank + 1) % size, (rank - 1) % size), lambda: base + (shift + (rank - 1) % size)),
        }[name]
        with calling:
            result = getattr(group, name)(x, *arguments, async_op=async_op)
            if not async_op:
                self.check(f"{name} {shift}", result, expected)
        del x
        with made_current(self.kind, maker):
            base * 0  # It takes the memory that was dropped, if it may.
        if async_op:
            self.pending.append((f"async {name} {shift}", result, expected))

    def check(self, name, result, expected):
        self.faults.append((name, (result != expected()).sum()))

    def wait(self, left):
        self.luck.shuffle(self.pending)
        while len(self.pending) > left:
            name, work, expected = self.pending.pop()
            with self.on_some_stream()[1]:
                self.check(name, work.wait(), expected)

    def replay(self, shift):
        x, out, replay, stream, _ = self.program.choice(self.graphs)
        self.wait(0)
        with self.on_some_stream(stream)[1]:
            x[...] = self.base + shift
            replay()
            self.check(f"replay {shift}", out, lambda: (self.base + shift) * self.size)

    def step(self, shift):
        draw = self.program
        names = draw.choices(["all_reduce", "reduce_scatter", "broadcast", "sendrecv"], k=2)
        calls = [
            (group, name, draw.choice([12, 6000, 300_000]), shift)
            for group, name in zip(self.groups, names, strict=True)
        ]
        if async_op := draw.random() < 0.5:
            self.luck.shuffle(calls)
        for call in calls:
            self.call(*call, async_op)
        if self.graphs and draw.random() < 0.3:
            self.replay(shift)
        self.wait(self.luck.randrange(5))


@pytest.mark.parametrize("seed", range(2))
def test_a_storm_of_calls_on_random_streams(world, gpu_kind, seed):
    import cupy

    with world.split(0) as other, user_stream(gpu_kind) as a, user_stream(gpu_kind) as b, user_stream(gpu_kind) as c:
        storm = Storm(world, other, gpu_kind, [a, b, c], seed)
        cupy.cuda.Device().synchronize()
        for shift in range(30):
            storm.step(shift)
        storm.wait(0)
        cupy.cuda.Device().synchronize()
    assert len(storm.faults) >= 60 and [name for name, count in storm.faults if count] == []
