"""The corners of the arithmetic: rounding, subnormals, signed zeros, NaN and wrapping."""

import numpy as np
import pytest
from ml_dtypes import finfo
from support.data import BFLOAT16, FLOATS, INTEGERS, OPS, random_bits, tree_map, values
from support.kinds import assert_same, to_host
from support.ranks import model_of

import distcomm as dc

pytestmark = pytest.mark.mpi


def without_payloads(tree):
    def canonical(x):
        x = to_host(x).copy()
        with np.errstate(invalid="ignore"):
            x[x != x] = np.nan if x.dtype in FLOATS else 0
        return x

    return tree_map(canonical, tree)


def check(world, kind, name, xs, *args, **options):
    expected = getattr(model_of(world, kind.on_gpu), name)(xs, *args, **options)
    found = getattr(world, name)(kind.make(xs[world.rank]), *args, **options)
    assert_same(without_payloads(found), without_payloads(expected), f"{name}{args}{options}")


def corners(dtype):
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        return np.array([0, 1, 3, info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1], dtype)
    info = finfo(dtype)
    sizes = np.array(
        [0, info.smallest_subnormal, info.smallest_normal, info.eps, 0.5, 1, info.max, np.inf, np.nan], dtype
    )
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize("op", OPS)
def test_corner_values_meet_each_other(world, device_kind, op):
    def make(rank):
        """Ranks 0 and 1 hold every pair; later ranks repeat one of the two, or draw at random."""
        tensors = []
        for dtype in FLOATS if op == "mean" else FLOATS + INTEGERS:
            pool = corners(dtype)
            pairs = np.meshgrid(pool, pool)[rank % 2].ravel()
            tensors += [pairs, pairs[:7], np.random.default_rng(rank).choice(pool, 1001)]
        return tensors

    xs = [make(rank) for rank in range(world.size)]
    check(world, device_kind, "all_reduce", xs, op)
    check(world, device_kind, "reduce_scatter", xs, op)


def test_any_bit_patterns(world, device_kind):
    xs = [[random_bits((20_001,), dtype, rank) for dtype in FLOATS] for rank in range(world.size)]
    for op in OPS:
        check(world, device_kind, "all_reduce", xs, op)


def test_casts_round_once_to_nearest_even(world, device_kind):
    every = np.arange(2**16, dtype=np.uint16)
    ties = np.concatenate(
        [1 + np.arange(64) * 2.0**-11, 1 + np.arange(64) * 2.0**-8, np.arange(64) * 2.0**-25, [65520]]
    )
    near_ties = np.concatenate([ties, ties * (1 + 2.0**-40), ties * (1 - 2.0**-40)])
    x = [every.view(np.float16), every.view(BFLOAT16), near_ties, near_ties.astype(np.float32)]
    x += [corners(dtype) for dtype in FLOATS] + [random_bits((5001,), "float32")]
    for dtype in FLOATS:
        check(world, device_kind, "all_gather", [x] * world.size, dtype=dtype)
        check(world, device_kind, "all_reduce", [x] * world.size, "max", dtype=dtype)


def test_16_bit_sums_are_not_rounded_at_each_hop(world, device_kind):
    for holder in range(world.size):
        x = device_kind.make(np.array([256 if world.rank == holder else 1], BFLOAT16))
        assert to_host(world.all_reduce(x))[0] == {1: 256, 2: 256, 3: 258, 4: 260, 5: 260}[world.size]
        assert to_host(world.all_reduce(x, dtype="float32"))[0] == 255 + world.size
    largest = np.array([65504], np.float16)
    assert_same(world.all_reduce(device_kind.make(largest), "mean"), largest)


def test_by_example(world, last):
    def reduced(op, others, on_last, dtype):
        return world.all_reduce(np.array(on_last if world.rank == last else others, dtype), op)

    assert np.isnan(reduced("min", [1, np.nan], [np.nan, 4], "float32")).all()
    assert np.isnan(reduced("max", [1, np.nan], [np.nan, 4], "float32")).all()
    assert np.signbit(reduced("min", [0.0, -0.0], [-0.0, 0.0], "float32")).all()
    assert not np.signbit(reduced("max", [0.0, -0.0], [-0.0, 0.0], "float32")).any()
    assert np.signbit(reduced("sum", -0.0, -0.0, "float32"))
    assert reduced("min", 0, 2**64 - 1, "uint64") == 0
    assert reduced("sum", 1, 32767, "int16") == -32769 + last
    for op, answer in (("sum", [1, 1, 1, 0]), ("max", [1, 1, 1, 0]), ("prod", [1, 0, 0, 0]), ("min", [1, 0, 0, 0])):
        assert_same(reduced(op, [1, 1, 0, 0], [1, 0, 1, 0], bool), np.array(answer, bool))


def test_fusion_does_not_change_bits(world, device_kind):
    lengths = np.random.default_rng(0).integers(1, 3000, 100)
    xs = [[values((n,), seed=(rank, n)) for n in lengths] for rank in range(world.size)]
    mine, expected = device_kind.make(xs[world.rank]), model_of(world, device_kind.on_gpu).all_reduce(xs)
    assert_same(world.all_reduce(mine), expected)
    assert_same([world.all_reduce(x) for x in mine], expected)
    assert_same(world.all_gather(world.reduce_scatter(mine)), expected)


def test_unordered_reductions_are_right_and_the_same_on_every_rank(world, device_kind):
    """Small whole numbers, which any order adds exactly."""
    dtypes = [*FLOATS, np.dtype("int16"), np.dtype("uint64"), np.dtype(bool), np.dtype("complex64")]
    with dc.init(ordered=False) as group:
        for length, chosen in ((5, dtypes), (700_001, [np.dtype("float32")]), (100_003, dtypes)):
            xs = [[(values((length,), "uint8", r) % 3).astype(d) for d in chosen] for r in range(world.size)]
            check(group, device_kind, "all_reduce", xs)
            check(group, device_kind, "reduce_scatter", xs)
            for op in ("max", "min", "prod"):
                check(group, device_kind, "all_reduce", [x[:4] for x in xs], op)
        xs = [values((300_001,), seed=rank) for rank in range(world.size)]
        mean = to_host(group.all_reduce(device_kind.make(xs[world.rank]), "mean"))
    np.testing.assert_allclose(mean, np.mean(xs, 0), atol=1e-4)
    assert_same(world.broadcast(mean), mean)
