"""A pipeline gives what the separate calls give."""

import tracemalloc

import numpy as np
import pytest
from support import model
from support.data import batch, values
from support.kinds import MIXED, assert_same, assert_untouched
from support.memory import MIB, measures_memory, peak_growth
from support.ranks import assert_still_works, model_of
from support.stages import build, expected_of, stages_for

import distcomm as dc

pytestmark = pytest.mark.mpi

COLLECTIVES = {
    "all_reduce": [{"op": "mean"}, {"dtype": "float32"}],
    "reduce_scatter": [{"axis": 0}, {"axis": -1}, {"axis": None}],
    "all_gather": [{"axis": 0}, {"axis": -1, "dtype": "float32"}, {"axis": None}, {"axis": -1, "stack": True}],
    "all_to_all": [{"split_axis": 0, "concat_axis": -1}, {"split_axis": -1, "concat_axis": 0}],
    "broadcast": [{}],
    "scatter": [{"axis": -1}],
}


def results(world, kind, stages, xs):
    return expected_of(stages, xs, [model_of(world, kind.on_gpu, rank) for rank in range(world.size)])


def check(world, kind, stages, xs, layouts=(MIXED,)):
    try:
        kind.verify(build(stages, world), xs[world.rank], results(world, kind, stages, xs)[world.rank], layouts)
    except Exception as error:
        error.add_note(f"stages: {stages}")
        raise


def inputs(world, shape):
    """Each rank's tensor, then each rank's list of tensors."""
    tensors = [values(shape, "float16", rank) for rank in range(world.size)]
    return tensors, [[x, -x[::-1]] for x in tensors]


@pytest.mark.parametrize("name", COLLECTIVES)
def test_every_stage_before(world, device_kind, name):
    for xs in inputs(world, (4, 3)):
        for stage in stages_for(xs[0]):
            for options in COLLECTIVES[name]:
                check(world, device_kind, [stage, (name, options)], xs)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_every_stage_after(world, device_kind, name):
    for xs in inputs(world, (2 * world.size, 2 * world.size)):
        for options in COLLECTIVES[name]:
            for stage in stages_for(results(world, device_kind, [(name, options)], xs)[0]):
                check(world, device_kind, [(name, options), stage], xs)


def test_stages_with_long_rows(world, host):
    """Rows of several tensors then take turns on the wire, or one row of the wire goes to several places."""
    tensors, lists = inputs(world, (41 * world.size, 2 * 1031))
    check(world, host, [("concat", {"axis": 1}), ("reduce_scatter", {})], lists, ("dense",))
    for stage in (
        ("split", {"num_or_sections": 2, "axis": 1}),
        ("tile", {"repeats": (2, 2)}),
        ("repeat", {"count": 2, "axis": 0}),
    ):
        check(world, host, [("all_reduce", {}), stage], tensors, ("dense", "padded"))
        check(world, host, [("all_gather", {}), stage], tensors, ("dense",))
    check(world, host, [("tile", {"repeats": (2, 2)}), ("all_reduce", {})], tensors, ("dense", "padded"))


def test_a_stage_after_an_uneven_cut(world, device_kind):
    xs, _ = inputs(world, (world.size + 1, 3))
    for collective in (("reduce_scatter", {}), ("all_to_all", {"split_axis": 1})):
        for stage in (("tile", {"repeats": (2, 2)}), ("repeat", {"count": 2, "axis": 0}), ("unstack", {"axis": 1})):
            check(world, device_kind, [collective, stage], xs)


def chains(world):
    repeat, tile = ("repeat", {"count": 4, "axis": 2}), ("tile", {"repeats": (1, 2, 1)})
    exchange, back = (
        ("all_to_all", {"split_axis": 2, "concat_axis": 1}),
        ("all_to_all", {"split_axis": 1, "concat_axis": 2}),
    )
    unstack, stack = ("unstack", {"axis": 2}), ("stack", {"axis": 0})
    return [
        [("all_reduce", {})],
        [repeat, exchange],
        [repeat, exchange, tile],
        [tile, repeat, exchange, back, unstack, stack],
        [("reduce_scatter", {"axis": 1}), tile, ("all_gather", {"axis": 1}), ("all_reduce", {"op": "max"})],
        [tile, ("reduce", {"root": world.size - 1})],
        [("gather", {}), ("broadcast", {}), repeat],
        [unstack, ("all_gather", {"stack": True}), stack],
    ]


def test_chains(world, kind):
    for shape in ((2, 7, 3), (30, 701, 3)):
        for stages in chains(world):
            check(world, kind, stages, inputs(world, shape)[0], ("dense", MIXED) if shape[0] == 2 else (MIXED,))


def test_list_forms_and_ragged(world, device_kind):
    xs, _ = inputs(world, (world.size, 5))
    check(world, device_kind, [("unstack", {}), ("all_to_all_list", {}), ("stack", {"axis": 1})], xs)
    check(world, device_kind, [("split", {"num_or_sections": world.size}), ("reduce_scatter_list", {})], xs)
    check(world, device_kind, [("all_gather_list", {}), ("concat_by_numel", {})], xs)
    batches = [[batch([rank, 2, 0], seed=rank), batch([1, rank, 3], seed=9)] for rank in range(world.size)]
    check(world, device_kind, [("sequence_concat", {}), ("all_to_all", {})], batches)
    check(world, device_kind, [("concat", {}), ("all_gather_list", {}), ("sequence_concat", {})], batches)


def test_bound_steps_replay(world, kind):
    for stages in chains(world):
        xs, _ = inputs(world, (2, 7, 3))
        x = kind.make(xs[world.rank], "strided")
        out = kind.poisoned(results(world, kind, stages, xs)[world.rank], MIXED)
        step = build(stages, world).bind(x, out=out)
        assert_untouched(out)
        for turn in range(3):
            xs = [values(x.shape, "float16", (rank, turn)) for rank in range(world.size)]
            x[...] = kind.make(xs[world.rank])
            assert (step(async_op=True).wait() if turn == 1 else step()) is out
            assert_same(out, results(world, kind, stages, xs)[world.rank])
            world.barrier()
        work = build(stages, world)(x, async_op=True)
        assert_same(work.wait(), results(world, kind, stages, xs)[world.rank])


def test_a_bound_step_in_place_behind_async_calls(world):
    x = np.ones(200_000, "int64")
    step = dc.Pipeline(world).all_reduce().bind(x, out=x)
    works = [step(async_op=True), world.all_reduce(x, out=x, async_op=True)]
    assert (step() == world.size**3).all() and all(work.done() for work in works)


def test_bound_steps_are_checked(world, host, last):
    outs = host.poisoned([np.ones(3), np.ones(4)])
    steps = [dc.Pipeline(world).all_reduce().bind(np.ones(len(out)), out=out) for out in outs]
    for odd in (steps[1], world.barrier):
        with pytest.raises(dc.MismatchError):
            (odd if world.rank == last else steps[0])()
    with pytest.raises(dc.MismatchError):
        dc.Pipeline(world).tile(2 + (world.rank == last)).all_reduce().bind(np.ones(1))
    assert_untouched(outs)
    assert steps[0]().tolist() == [world.size] * 3


def test_a_bad_stage_on_one_rank(world, host):
    base, x = dc.Pipeline(world), np.ones(4)
    parts = 2 if world.rank else 3
    for pipeline in (
        base.split(parts).all_reduce(),
        base.all_reduce().split(parts),
        base.all_reduce().split(parts).all_reduce(),
    ):
        out = host.poisoned(model.split(x, 2))
        with pytest.raises(dc.PeerError if world.rank else ValueError, match="split"):
            pipeline(x, out=out)
        assert_untouched(out)
        assert_still_works(world)


@measures_memory
@pytest.mark.parametrize("case", ["repeat before", "stack before", "tile after", "unstack after"])
def test_no_intermediate_array(world, case):
    x, base = np.ones((60, 400, 512), "float32"), dc.Pipeline(world)
    pipeline, given = {
        "repeat before": (base.repeat(4, axis=2).all_to_all(split_axis=2, concat_axis=1), x[..., :128]),
        "stack before": (base.stack(1).reduce_scatter(), list(x)),
        "tile after": (base.all_gather().tile((1, 2, 1)), x[: 60 // world.size]),
        "unstack after": (base.all_gather().unstack(1), x[: 60 // world.size]),
    }[case]
    outs = []
    growth = peak_growth(lambda: outs.append(pipeline(given)))
    result = outs[0] if isinstance(outs[0], list) else outs
    assert growth - sum(t.nbytes for t in result) < 32 * MIB < x.nbytes


def test_a_bound_step_allocates_nothing(world):
    x = [np.ones((16, 64)) for _ in range(100)]
    step = dc.Pipeline(world).stack().all_reduce().tile(2).repeat(2, 0).bind(x, out=np.empty((200, 16, 128)))
    step()
    tracemalloc.start()
    try:
        step()
        assert tracemalloc.get_traced_memory()[1] < 65536
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "broadcast"])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_shard_after_a_collective(world, device_kind, name, axis):
    xs, _ = inputs(world, (5, 3))
    whole = results(world, device_kind, [(name, {})], xs)[world.rank]
    expected = np.array_split(whole.ravel() if axis is None else whole, world.size, axis or 0)[world.rank]
    device_kind.verify(build([(name, {})], world).shard(axis=axis), xs[world.rank], expected)


def test_a_bound_step_follows_new_offsets(world):
    x = dc.Ragged.from_lengths(np.arange(4), [2, 2])
    step = dc.Pipeline(world).all_gather().broadcast().bind(x)
    assert step().values is step().values
    world.broadcast(dc.Ragged.from_lengths(np.arange(4), [1, 3]), out=x)
    assert step().lengths.tolist() == [1, 3] * world.size


def test_the_background_keeps_the_callers_torch_grad_mode(world):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    pipeline, x = dc.Pipeline(world).reduce_scatter().all_gather(), torch.ones(7)
    first, second = (torch.nn.Parameter(torch.zeros(7)) for _ in range(2))
    with torch.no_grad():
        pipeline(x, out=first, async_op=True).wait()
        pipeline.bind(x, out=second)(async_op=True).wait()
    assert first.tolist() == second.tolist() == [world.size] * 7
