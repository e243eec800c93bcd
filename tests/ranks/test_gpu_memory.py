"""No allocator reuses GPU memory while a stream still has work queued on it.

Each test makes its calls once before it keeps the stream busy, since compiling and allocating would wait for the GPU.
"""

import gc
import sys
import threading
import types

import numpy as np
import pytest
from support.foreign import Foreign
from support.kinds import KINDS, address, assert_same
from support.streams import default_stream, keep_busy, made_current, user_stream

import distcomm as dc

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]

STEPS, LENGTH = 5, 1000


def numbered(kind, count=STEPS):
    return kind.make([np.full(LENGTH, step, "float32") for step in range(count)])


@pytest.mark.parametrize("call", ["recv", "async recv", "collective", "pipeline"])
def test_results_that_are_dropped_while_kernels_read_them(world, gpu_kind, call):
    """All calls start on an idle stream; only then is another kept busy with reading their results."""
    xs, seen = numbered(gpu_kind), gpu_kind.poisoned(np.zeros(STEPS, "float32"))
    tile = dc.Pipeline().tile(1)

    def result_for(x):
        if call == "collective":
            return world.all_reduce(x, "max", async_op=True)
        if call == "pipeline":
            return tile(x, async_op=True)
        world.send(x, world.rank, async_op=True)
        return world.recv(world.rank, async_op=True) if call == "async recv" else None

    with user_stream(gpu_kind) as caller, user_stream(gpu_kind) as reader:
        for milliseconds in (0, 40):
            for step, x in enumerate(xs):
                with made_current(gpu_kind, caller):
                    work = result_for(x)
                result = work.wait() if work else world.recv(world.rank)
                keep_busy(reader, milliseconds)
                seen[step : step + 1] = result[:1]
                del work, result
        assert_same(seen, np.arange(STEPS, dtype="float32"))


def test_a_dropped_result_is_given_back(world):
    import cupy

    x, pool = cupy.ones(1 << 20), cupy.get_default_memory_pool()
    world.all_reduce(x, async_op=True).wait()
    gc.collect()
    before = pool.used_bytes()
    for _ in range(10):
        world.all_reduce(x, async_op=True).wait()
    cupy.cuda.Device().synchronize()
    world.all_reduce(x[:1])
    assert pool.used_bytes() < before + 2 * x.nbytes


def test_a_dropped_input_is_given_back_without_another_call(world):
    """CuPy collects garbage when it runs out of memory."""
    import cupy

    pool, out = cupy.get_default_memory_pool(), cupy.empty(1 << 20)
    world.all_reduce(cupy.ones(1 << 20), out=out)
    cupy.cuda.Device().synchronize()
    gc.collect()
    before, x = pool.used_bytes(), cupy.ones(1 << 20)
    world.all_reduce(x, out=out)
    del x
    cupy.cuda.Device().synchronize()
    gc.collect()
    assert pool.used_bytes() == before


def test_a_collection_on_another_thread_leaves_a_capture_alone(world):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    import cupy

    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    gc.collect()
    with torch.cuda.stream(torch.cuda.Stream()):
        world.all_reduce(cupy.ones(LENGTH))
        torch.cuda.synchronize()
        graph.capture_begin()
        x += 1
        collector = threading.Thread(target=gc.collect)
        collector.start()
        collector.join()
        graph.capture_end()
    graph.replay()
    assert x.tolist() == [1] * 4


def test_a_collection_while_pytorch_is_being_imported(world, monkeypatch):
    import cupy

    errors = []
    world.all_reduce(cupy.ones(LENGTH))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", types.ModuleType("torch"))
        patch.setattr(sys, "unraisablehook", errors.append)
        gc.collect()
    assert not errors


@pytest.mark.parametrize("async_op", [False, True])
def test_pytorch_reuses_the_default_streams_own_memory_at_once(world, queued, async_op):
    """Otherwise a model's activations would pile up while the host runs ahead."""
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    out = torch.empty(1 << 20, device="cuda")
    with default_stream(KINDS["torch-cuda"]()) as stream:
        for milliseconds in (0, 100):
            x = torch.ones(1 << 20, device="cuda")
            where = address(x)
            keep_busy(stream, milliseconds)
            work = world.all_reduce(x, out=out, async_op=async_op)
            if async_op:
                work.wait()
            del x, work
            assert address(torch.empty_like(out)) == where
    assert_same(out, np.full(1 << 20, world.size, "float32"))


def test_cupys_memory_in_a_pytorch_tensor_that_is_dropped_at_once(world, queued):
    """PyTorch's allocator cannot guard it."""
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    import cupy

    out = torch.empty(LENGTH, device="cuda")
    with user_stream(KINDS["cupy"]()) as maker:
        for milliseconds in (0, 100):
            x = torch.from_dlpack(cupy.ones(LENGTH, "float32"))
            maker.synchronize()
            keep_busy(cupy.cuda.Stream.null, milliseconds)
            world.all_reduce(x, "min", out=out)
            del x
            overwriting = [cupy.zeros(LENGTH, "float32") for _ in range(4)]
            assert_same([out, overwriting[0]], [np.ones(LENGTH, "float32"), np.zeros(LENGTH, "float32")])


def test_a_call_under_a_dispatch_mode(world):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.ones(LENGTH, device="cuda")
    with FlopCounterMode(display=False):
        totals = [world.all_reduce(x), world.all_reduce(x, async_op=True).wait()]
    assert_same(totals, [np.full(LENGTH, world.size, "float32")] * 2)


def test_each_librarys_results_belong_to_its_own_stream(world):
    """In a call with tensors of both."""
    pytest.importorskip("torch", reason="PyTorch is not installed")
    cupy_kind, torch_kind = KINDS["cupy"](), KINDS["torch-cuda"]()
    x = np.ones(LENGTH, "float32")
    ours, theirs = cupy_kind.make(x), torch_kind.make(x)
    with user_stream(cupy_kind), user_stream(torch_kind):
        for kind, at in ((cupy_kind, 0), (torch_kind, 1)):
            where = address(dc.tile([ours, theirs], 1)[at])
            assert address(dc.tile([ours, theirs][at], 1)) == where, kind.name


def test_another_librarys_input_that_is_dropped_at_once(world):
    """Its allocator would reuse the memory on its own stream, while the kernel is queued on CuPy's."""
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    with user_stream(KINDS["cupy"]()) as stream:
        for milliseconds in (0, 50):
            keep_busy(stream, milliseconds)
            result = dc.tile(Foreign(torch.ones(LENGTH, device="cuda")), 1)
            overwriting = [torch.zeros(LENGTH, device="cuda") for _ in range(4)]
        assert_same([result, overwriting[0]], [np.ones(LENGTH, "float32"), np.zeros(LENGTH, "float32")])


def test_a_bound_step_that_is_dropped_after_a_run_on_another_stream(world, gpu_kind):
    out, zero = gpu_kind.make([np.full(STEPS * LENGTH, -1, "float32"), np.zeros(LENGTH, "float32")])
    with user_stream(gpu_kind) as first, user_stream(gpu_kind) as second:
        for milliseconds in (0, 50):
            with made_current(gpu_kind, first):
                step = dc.Pipeline().concat().bind(numbered(gpu_kind), out=out)
            first.synchronize()
            keep_busy(second, milliseconds)
            step()
            del step
            with made_current(gpu_kind, first):
                overwriting = [zero * 0 for _ in range(4 * STEPS)]
        assert_same(
            [out, overwriting[0]], [np.arange(STEPS, dtype="float32").repeat(LENGTH), np.zeros(LENGTH, "float32")]
        )


def test_background_threads_never_switch_back_to_another_gpu(world, gpu_kind, monkeypatch):
    """That is what leaving CuPy's `with Device` does, and on a new thread it makes a context on GPU 0."""
    import cupy

    entered_by = []

    class Watched(cupy.cuda.Device):
        def __enter__(self):
            entered_by.append(threading.current_thread())
            return super().__enter__()

    x = numbered(gpu_kind, 1)
    monkeypatch.setattr(cupy.cuda, "Device", Watched)
    world.all_reduce(x, async_op=True).wait()
    world.sendrecv(x, world.rank, world.rank, async_op=True).wait()
    assert set(entered_by) == {threading.current_thread()}
