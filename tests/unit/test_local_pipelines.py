"""Pipelines without a group, and their bound steps."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import model
from support.data import batch, values
from support.kinds import MIXED, assert_same, assert_untouched
from support.stages import build, expected_of, stages_for
from support.strategies import shapes

import distcomm as dc


def test_every_pair_of_stages(device_kind):
    for x in (values((4, 2)), [values((2, 3), seed=seed) for seed in range(2)]):
        for first in stages_for(x):
            for second in stages_for(expected_of([first], [x])[0]):
                (expected,) = expected_of([first, second], [x])
                device_kind.verify(build([first, second]), x, expected, layouts=(MIXED,))


@given(st.data(), shapes(1, 2), st.integers(1, 4))
def test_chains_of_stages(kind, data, shape, length):
    x = expected = values(shape, data.draw(st.sampled_from(["float16", "int8", "float64"])))
    stages = []
    for _ in range(length):
        stages.append(data.draw(st.sampled_from(stages_for(expected))))
        (expected,) = expected_of(stages[-1:], [expected])
    kind.verify(build(stages), x, expected)
    assert_same(build(stages).bind(kind.make(x, MIXED), out=kind.poisoned(expected, MIXED))(), expected)


def test_ragged_stages(kind):
    batches = [batch([2, 0, 3, 1], seed=1), batch([1, 1, 0, 4], seed=2)]
    joined = dc.Pipeline().sequence_concat()
    kind.verify(joined.split(2), batches, model.split(model.sequence_concat(batches), 2))
    kind.verify(joined.sequence_split(kind.make(batches)), batches, batches)


def test_each_method_returns_a_new_pipeline():
    x, base = values((2, 3)), dc.Pipeline().tile(2)
    longer, other = base.repeat(2, 0), base.unstack()
    assert_same([base(x), longer(x), other(x)], [np.tile(x, 2), np.tile(x, 2).repeat(2, 0), list(np.tile(x, 2))])


def test_one_pipeline_takes_any_shapes(kind):
    pipeline = dc.Pipeline().repeat(2, 0).tile(2).unstack().stack(-1)
    for shape in ((2, 3), (5, 1), (2, 3)):
        x = values(shape)
        kind.verify(pipeline, x, np.tile(x.repeat(2, 0), 2).T)


def test_results_do_not_share_the_reused_buffers():
    pipeline = dc.Pipeline().tile(2).repeat(2, 0).tile(2)
    xs = [values((3,), seed=seed) for seed in range(2)]
    assert_same([pipeline(x) for x in xs], [np.tile(np.tile(x, 2).repeat(2), 2) for x in xs])


def test_a_bound_step_replays_on_its_buffers(kind):
    stages = [("stack", {"axis": -1}), ("tile", {"repeats": (2, 1, 1)})]
    for layout in kind.layouts[:5]:
        first = [values((3, 4), seed=seed) for seed in range(2)]
        x, out = kind.make(first, layout), kind.poisoned(expected_of(stages, [first])[0], layout)
        step = build(stages).bind(x, out=out)
        assert_untouched(out)
        for seed in range(3):
            fresh = [first[0], values((3, 4), seed=10 + seed)]
            x[1][...] = kind.make(fresh[1])
            assert step() is out
            assert_same(out, expected_of(stages, [fresh])[0])


def test_a_bound_step_rereads_inputs_that_need_a_copy(host):
    """A byte-swapped input, and an input that `out` overlaps."""
    swapped, out, buffer = np.zeros(4, ">f4"), np.zeros(8, ">f4"), np.zeros(8, "float32")
    steps = dc.Pipeline().tile(2).bind(swapped, out=out), dc.Pipeline().tile(2).bind(buffer[1:5], out=buffer)
    for seed in range(2):
        swapped[:] = buffer[1:5] = x = values((4,), seed=seed)
        assert_same([step() for step in steps], [np.tile(x, 2)] * 2)


def test_a_bound_step_keeps_its_tensors_alive(kind):
    x = values((100_000,))
    tensors = kind.make([x, x])
    step = dc.Pipeline().concat().bind(tensors, out=kind.poisoned(np.tile(x, 2)))
    tensors.clear()
    gc.collect()
    others = [kind.poisoned(x) for _ in range(4)]
    assert_same(step(), np.tile(x, 2))
    assert_untouched(others)


def test_a_bound_step_allocates_nothing():
    x = [values((64, 64), seed=seed) for seed in range(200)]
    step = dc.Pipeline().stack(-1).repeat(2, 0).unstack(1).concat().bind(x, out=np.empty((8192, 200), "float32"))
    step()
    tracemalloc.start()
    try:
        step()
        assert tracemalloc.get_traced_memory()[1] < 16384
    finally:
        tracemalloc.stop()


def test_async_without_a_group(kind):
    x, pipeline = values((3, 4)), dc.Pipeline().tile(2)
    step = pipeline.bind(kind.make(x), out=kind.poisoned(np.tile(x, 2)))
    for work in (pipeline(kind.make(x), async_op=True), step(async_op=True)):
        assert_same(work.wait(), np.tile(x, 2))
        assert work.done()


def test_refusals(host):
    x, out = values((4,)), host.poisoned(values((7,)))
    for call in (
        lambda: dc.Pipeline().all_reduce()(x),
        lambda: dc.Pipeline().tile(repeat=2)(x),
        lambda: dc.Pipeline().tile(2, out=out)(x),
        lambda: dc.Pipeline().tile(2).split(3)(x),
        lambda: dc.Pipeline().tile(2)(x, out=out),
        lambda: dc.Pipeline().tile(2).bind(x, out=out),
    ):
        with pytest.raises((ValueError, TypeError)):
            call()
    assert_untouched(out)


def test_a_bound_step_follows_its_own_pytorch_result():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    x = torch.ones(3)
    step = dc.Pipeline().tile(2).bind(x)
    y = step()
    for value, change in enumerate((lambda: None, y.share_memory_, x.share_memory_), start=2):
        change()
        x.fill_(value)
        version = y._version
        assert step() is y and y.tolist() == [value] * 6 and y._version > version


def run_alone(program):
    subprocess.run([sys.executable, "-c", f"import os, numpy as np, distcomm as dc\n{program}"], check=True, timeout=60)


def test_bind_as_the_first_pytorch_call():
    pytest.importorskip("torch", reason="PyTorch is not installed")
    run_alone("import torch; step = dc.Pipeline().tile(2).bind(torch.ones(2)); assert step() is step()")


def test_async_in_a_forked_child():
    run_alone(
        "def tiled(): return len(dc.Pipeline().tile(2)(np.ones(3), async_op=True).wait())\n"
        "tiled()\n"
        "if not os.fork(): import signal; signal.alarm(20); os._exit(tiled())\n"
        "assert os.waitstatus_to_exitcode(os.wait()[1]) == 6"
    )
