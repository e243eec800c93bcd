"""Python numbers in reductions follow Python's arithmetic."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import values
from support.kinds import assert_same, assert_untouched
from support.ranks import assert_still_works, model_of

import distcomm as dc

pytestmark = pytest.mark.mpi

FOLDS = {"sum": sum, "mean": lambda xs: sum(xs) / len(xs), "prod": math.prod, "min": min, "max": max}
# Floats add and multiply exactly in any order, so the placement of the ranks does not matter.
SMALL = st.booleans() | st.integers(-9, 9) | st.integers(-9, 9).map(lambda n: n / 4)
EDGES = st.builds(
    lambda bits, step, sign: sign * (2**bits + step), *map(st.sampled_from, ((1, 31, 40, 61, 62), (-1, 0), (-1, 1)))
)


def assert_number(found, expected):
    assert (type(found), found) == (type(expected), expected)


@given(data=st.data(), op=st.sampled_from(list(FOLDS)))
def test_any_mix_of_types(world, data, op):
    """The widest type that any rank has is the result's, even where `min` picks another rank's number."""
    xs = data.draw(st.lists(SMALL, min_size=world.size, max_size=world.size))
    expected = FOLDS[op](xs)
    expected = max(map(type, [expected, *xs]), key=[bool, int, float].index)(expected)
    x = xs[world.rank]
    for _ in range(2):
        assert_number(world.all_reduce(x, op), expected)
    assert_number(world.reduce({"n": x}, op, async_op=True).wait(), {"n": expected} if world.rank == 0 else None)
    assert_number(world.reduce_scatter_list([x] * world.size, op), expected)
    assert_same(world.reduce_scatter(x, op, axis=None), np.array([expected])[world.rank :])
    assert_number(dc.Pipeline(world).all_reduce(op).bind(x)(), expected)


@given(data=st.data(), op=st.sampled_from(["sum", "prod"]))
def test_an_int_is_exact_or_an_overflow_on_every_rank(world, data, op):
    xs = data.draw(st.lists(EDGES, min_size=world.size, max_size=world.size))
    expected, x = FOLDS[op](xs), xs[world.rank]
    world.all_reduce(1, op)  # A plan for small ints must not serve large ones.
    if -(2**63) <= expected < 2**63:
        assert_number(world.all_reduce(x, op), expected)
        return
    for call in (world.all_reduce, world.reduce, lambda x, op: world.reduce_scatter(x, op, axis=None)):
        with pytest.raises(OverflowError, match=rf"#\d+ on rank {world.rank}: the {op} of x .* does not fit int64"):
            call(x, op)


def test_an_overflow_writes_nothing(world, kind, last):
    x = values((300_000,))
    out = kind.poisoned(x)
    with pytest.raises(OverflowError, match=r'x\["count"\]'):
        world.all_reduce({"a": kind.make(x), "count": 2**63 - 1}, out={"a": out, "count": np.array(0)})
    assert_untouched(out)
    assert_still_works(world)


def test_one_ranks_int_is_beyond_int64(world):
    with pytest.raises(OverflowError, match="71 bits"):
        world.all_reduce(2**70 if world.rank == 0 else 1)
    assert_still_works(world)


def test_numbers_beside_tensors(world, kind):
    xs = [values((5,), seed=rank) for rank in range(world.size)]
    total = world.all_reduce([True, kind.make(xs[world.rank]), world.rank or 1j], "mean")
    assert_same(total[1], model_of(world, kind.on_gpu).all_reduce(xs, "mean"))
    assert_number(total[0], 1.0)
    assert total[2] == pytest.approx((sum(range(world.size)) + 1j) / world.size)


def test_tensors_keep_their_own_rules(world):
    assert_same(world.all_reduce(np.True_), np.array(True))
    assert_same(world.all_reduce(np.int64(2**62)), np.array([2**62] * world.size).sum())
    with pytest.raises(TypeError, match="mean"):
        world.all_reduce(np.int64(1), "mean")
    assert world.all_reduce(0.5 if world.rank else np.float64(0.5)) == world.size / 2


def test_only_reductions_mix_types(world, last):
    for call in (
        lambda: world.all_gather(1.5 if world.rank == last else 1, stack=True),
        lambda: world.all_reduce(np.float32(1) if world.rank == last else 1),
    ):
        with pytest.raises(dc.MismatchError):
            call()


def test_a_number_that_earlier_stages_pass_on(world, last):
    start = dc.Pipeline(world)
    for before in (start.tile(()), start.tile(()).tile_grad((), ()).tile(()), start.tile(()).tile_grad((), ())):
        assert_number(before.all_reduce()(True), world.size)
        assert_number(before.all_reduce("mean")(world.rank), last / 2)
        assert_number(before.all_reduce()(2**53 + 1), world.size * (2**53 + 1))
        for op in ("sum", "prod"):
            with pytest.raises(OverflowError, match="does not fit int64"):
                before.all_reduce(op)(2**62)


def test_numbers_that_a_stage_has_joined_stay_tensors(world):
    results = dc.Pipeline(world).all_gather(stack=True).unstack().all_reduce()(True)
    assert [(type(result), result.dtype) for result in results] == [(np.ndarray, bool)] * world.size
