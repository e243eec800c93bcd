"""What only a GPU shows: streams, graphs, and no wait on the host."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support import model
from support.data import DTYPES_OF_OP, batch, values
from support.kinds import assert_same
from support.streams import keep_busy, user_stream

import distcomm as dc
from distcomm import _native
from distcomm.dtypes import find_dtype
from distcomm.gpu import tables as gpu_tables
from distcomm.plan.folds import OP_CODES
from distcomm.tensors.libraries import cupy_sample, load_cupy

pytestmark = pytest.mark.gpu


def calls(n):
    x = values((n, 6))
    return [
        ("concat_by_numel", [x, x[0]], ()),
        ("split_by_numel", x, ([(n,), (5, n)],)),
        ("concat", [x, -x], (1,)),
        ("stack", [x, -x], (-1,)),
        ("unstack", x, (1,)),
        ("split", x, (2, 1)),
        ("tile", x, ((2, 2),)),
        ("repeat", x, (2, 0)),
        ("tile_grad", x, ((n, 2), (1, 3))),
        ("sequence_concat", [batch([n, 0, 2]), batch([1, 2, n])], ()),
    ]


def test_kernels_do_not_wait_on_the_host(gpu_kind):
    with user_stream(gpu_kind) as stream:
        for n, busy in ((40, False), (44, True)):  # The first round compiles; the second needs new plans.
            expected = [getattr(model, name)(x, *args) for name, x, args in calls(n)]
            given, outs = [(name, gpu_kind.make(x), args) for name, x, args in calls(n)], gpu_kind.poisoned(expected)
            keep_busy(stream, 500 * busy)
            for (name, x, args), out in zip(given, outs, strict=True):
                getattr(dc, name)(x, *args, out=out)
                assert not (busy and stream.done), f"{name} waited for the stream"
            assert_same(outs, expected)


def test_kernels_run_on_the_current_stream(gpu_kind):
    fresh = values((1000, 3))
    with user_stream(gpu_kind) as stream:
        for _ in range(3):
            x, source = gpu_kind.poisoned(fresh), gpu_kind.make(fresh)
            keep_busy(stream, 20)
            x[...] = source
            assert_same(dc.tile(x, 2), np.tile(fresh, 2))


def test_tables_outlive_a_long_queue_of_launches(gpu_kind):
    x = values((2000,))
    with user_stream(gpu_kind) as stream:
        given = gpu_kind.make(x)
        keep_busy(stream, 200)
        results = [dc.concat([given[n:], given[:n]]) for n in range(600)]
        assert_same(results, [np.roll(x, -n) for n in range(600)])


@pytest.mark.parametrize("count", [2, _native.FEW_ADDRESSES - 1, _native.FEW_ADDRESSES, 200])
def test_a_repeated_call_follows_its_tensors_and_streams(gpu_kind, count):
    turns = [[values((37,), seed=(turn, at)) for at in range(count)] for turn in range(12)]
    given = gpu_kind.make(turns)
    for _ in range(2):
        with user_stream(gpu_kind) as stream:
            keep_busy(stream, 20)
            assert_same([dc.stack(xs) for xs in given], [np.stack(xs) for xs in turns])


def test_a_launch_may_be_a_threads_first_use_of_the_gpu(gpu_kind):
    x = values((100, 3))
    given, outs = gpu_kind.make(x), gpu_kind.poisoned([np.tile(x, 2)] * 2)
    dc.tile(given, 2, out=outs[0])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dc.tile, given, 2, out=outs[1]).result()
    assert_same(outs, [np.tile(x, 2)] * 2)


@pytest.mark.parametrize("length", [1, 3, 4, 7, 4099, 70_001])
def test_bytes_are_copied_between_any_two_alignments(gpu_kind, length):
    x = values((length + 17,), "uint8")
    given = gpu_kind.make(x)
    for start in range(17):
        for gap in (0, 1, 2, 3, 8):
            expected = np.concatenate([x[:gap], x[start : start + length], x[:1]])
            assert_same(dc.concat([given[:gap], given[start : start + length], given[:1]]), expected)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_a_source_that_is_read_once_for_many_copies(gpu_kind, dtype):
    """Only a long one is."""
    for columns in (2048, 2051):
        x = values((4111 // np.dtype(dtype).itemsize, columns), dtype)
        assert_same(dc.tile(gpu_kind.make(x, "padded"), (2, 3)), np.tile(x, (2, 3)))
        assert_same(dc.tile(gpu_kind.make(x[:300]), (17, 9)), np.tile(x[:300], (17, 9)))


def test_a_bound_pipeline_can_be_captured_in_a_graph(gpu_kind):
    pipeline = dc.Pipeline().stack(-1).tile((2, 1))
    with user_stream(gpu_kind) as stream:
        x = gpu_kind.make([values((50,), seed=seed) for seed in range(100)])
        out = gpu_kind.poisoned(values((100, 100)))
        step = pipeline.bind(x, out=out)
        stream.begin_capture()
        step()
        graph = stream.end_capture()
        for turn in range(1, 3):
            fresh = [values((50,), seed=(turn, seed)) for seed in range(100)]
            for n in range(300):  # Other calls must not recycle the graph's tables.
                dc.concat([x[0][: n % 50], *x[: n // 3]])
            for tensor, source in zip(x, gpu_kind.make(fresh), strict=True):
                tensor[...] = source
            graph.launch(stream)
            assert_same(out, np.tile(np.stack(fresh, -1), (2, 1)))


def test_cupy_arrays_are_read_directly():
    """If this fails, CuPy has changed its layout: results stay right, but long lists get slower."""
    cupy = load_cupy()
    assert _native.know_cupy(cupy_sample(cupy))


def test_cupy_arrays_are_read_by_their_attributes_if_the_layout_is_unknown():
    cupy, x = load_cupy(), values((4, 6))
    try:
        assert not _native.know_cupy(cupy.ndarray((1, 1), np.int8))  # its shape and its strides cannot be told apart
        assert_same(dc.tile(cupy.asarray(x).T[::2], 2), np.tile(x.T[::2], 2))
    finally:
        _native.know_cupy(cupy_sample(cupy))


def test_devices_cannot_be_joined(gpu_kind):
    x = values((3,))
    for join in (dc.concat, dc.stack, dc.concat_by_numel):
        with pytest.raises(TypeError, match="device"):
            join([x, gpu_kind.make(x)])
    with pytest.raises((TypeError, ValueError)):
        dc.tile(x, 1, out=gpu_kind.poisoned(x))


@pytest.mark.parametrize("op", DTYPES_OF_OP)
def test_the_fold_of_more_ranks_than_share_a_gpu(op):
    cupy = load_cupy()
    for dtype in DTYPES_OF_OP[op]:
        terms, element = values((11, 320), dtype), find_dtype(dtype).element
        sources = cupy.asarray(terms.view(np.uint8))
        for ranks in range(2, len(terms) + 1):
            target, rows = cupy.zeros_like(sources[0]), [row.data.ptr for row in sources[:ranks]]
            divisor = ranks if op == "mean" else 1
            fold = gpu_tables.fold_table(target.data.ptr, rows, terms.shape[1], OP_CODES[op], element, element, divisor)
            fold.run(gpu_tables.Addresses(b""), cupy.cuda.get_current_stream().ptr)
            assert_same(target.get().view(dtype), model.fold(op, list(terms[:ranks])), f"{ranks} of {dtype}")


def test_sums_in_parts_do_not_share_their_scratch_between_streams(gpu_kind):
    shape, repeats, step = (1, 40), (9001, 1), dc.Pipeline().tile_grad((1, 40), (9001, 1))
    grads = [values((9001, 40), seed=seed) for seed in range(4)]
    given, outs = gpu_kind.make(grads), gpu_kind.poisoned([values(shape)] * 4)
    calls = [partial(dc.tile_grad, x, shape, repeats, out=out) for x, out in zip(given[:2], outs, strict=False)]
    calls += [step.bind(x, out=out) for x, out in zip(given[2:], outs[2:], strict=True)]
    load_cupy().cuda.runtime.deviceSynchronize()

    def repeat(call, grad, out):
        expected = model.tile_grad(grad, shape, repeats)
        with user_stream(gpu_kind) as stream:
            for _ in range(5):
                keep_busy(stream, 20)  # so that the streams' launches queue up, and then run side by side
                for _ in range(100):
                    call()
                assert_same(out, expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(repeat, calls, grads, outs))
