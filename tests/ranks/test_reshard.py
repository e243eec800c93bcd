"""Group.reshard, against slices of whole arrays."""

import numpy as np
import pytest
from hypothesis import strategies as st
from support.data import values
from support.kinds import MIXED, assert_same, assert_untouched
from support.ranks import assert_still_works
from support.resharding import moves, piece, uneven
from support.strategies import drawn_by_rank_0

import distcomm as dc

pytestmark = pytest.mark.mpi

ROWS, COLUMNS = dc.Layout(0), dc.Layout(1)
X = values((7, 5))


def mine(world, whole, layout, **options):
    return piece(whole, layout, world.rank, world.size, **options)


def test_drawn_trees(world, kind):
    tensors = st.tuples(moves(world.size), st.sampled_from(["int8", "float32", "float64", "complex64"]))
    cases = st.tuples(st.lists(tensors, min_size=1, max_size=3), st.sampled_from([None, "float16"]))
    for seed, (specs, dtype) in enumerate(drawn_by_rank_0(world, cases)):
        x, sources, targets, fresh, before, after = ([] for _ in range(6))
        for (shape, source, target), name in specs:
            whole = (np.arange(np.prod(shape)) % 100 + 10).astype(name).reshape(shape)
            cast = whole.astype(dtype) if dtype and whole.dtype.kind == "f" else whole
            x.append(mine(world, whole, source, cut=uneven(seed), halos=False, past_edge=1))
            sources.append(source), targets.append(target), fresh.append(mine(world, cast, target))
            before.append(mine(world, np.full_like(cast, 2), target, cut=uneven(-seed % 999), past_edge=2))
            after.append(mine(world, cast, target, cut=uneven(-seed % 999), past_edge=2))
        given = kind.make(x, MIXED) if any(each is not None for each in x) else None
        for _ in range(2):
            assert_same(world.reshard(given, sources, targets, dtype=dtype), fresh, f"{specs}")
            out = kind.make(before, kind.layouts[seed % 5])
            assert world.reshard(given, sources, targets, dtype=dtype, out=out) is out
            assert_same(out, after, f"out of {specs}")


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_long_pieces(world, device_kind, dtype):
    whole = {"w": values((1201, 907)), "b": values((907,), "int16")}
    source, target = {"w": ROWS, "b": dc.Layout()}, {"w": COLUMNS, "b": dc.Layout(0, ranks=range(world.size)[::-1])}
    x = {name: mine(world, whole[name], source[name]) for name in whole}
    cast = whole | {"w": whole["w"].astype(dtype or "float32")}
    expected = {name: mine(world, cast[name], target[name]) for name in whole}
    device_kind.verify(lambda x, **out: world.reshard(x, source, target, dtype=dtype, **out), x, expected)


def test_a_layout_serves_a_subtree_and_dicts_match_by_key(world):
    x = {"a": [mine(world, X, ROWS)] * 2, "b": None, 3: mine(world, X, COLUMNS)}
    given = dict(reversed(x.items())) if world.rank % 2 else x
    found = world.reshard(given, {3: COLUMNS, "a": ROWS}, dc.Layout(), async_op=True).wait()
    assert list(found) == list(given)
    assert_same(found, {"a": [X, X], "b": None, 3: X})


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("axis", [0, 2])
def test_a_halo_exchange_in_place(world, kind, axis, periodic):
    blocks = dc.Layout(axis, halo=2, periodic=periodic)
    wholes = [values((40, 30, 50), "float64", seed) for seed in range(2)]
    for bound in (False, True):
        fields = kind.make([mine(world, whole, blocks, halos=False, past_edge=7) for whole in wholes])
        if bound:
            dc.Pipeline(world).reshard(blocks, blocks).bind(fields, out=fields)()
        else:
            world.reshard(fields, blocks, blocks, out=fields)
        assert_same(fields, [mine(world, whole, blocks, past_edge=7) for whole in wholes])


def test_in_place_between_other_layouts(world, kind):
    whole, backwards = values((3 * world.size, 20_000)), dc.Layout(0, ranks=range(world.size)[::-1])
    x = kind.make(mine(world, whole, ROWS))
    assert_same(world.reshard(x, ROWS, backwards, out=x), mine(world, whole, backwards))


@pytest.mark.mpi(min_size=3)
def test_ranks_with_copies_share_the_sending_of_whole_tensors(world):
    """The copies differ here, so that a result shows who sent it. Long and short tensors alternate."""
    if world.local_size < world.size:
        pytest.skip("a sender on the receiver's host comes first")
    keys = range(12)[:: -1 if world.rank % 2 else 1]
    x = {key: np.full(100 if key % 2 else 1, world.rank) for key in keys} if world.rank < 2 else None
    found = world.reshard(x, dc.Layout(ranks=[0, 1]), dc.Layout(ranks=[2]))
    if world.rank == 2:
        assert np.bincount(np.concatenate(list(found.values()))).tolist() == [303, 303]
        assert all(len(set(each)) == 1 for each in found.values())


def test_between_other_stages(world, kind):
    edged = dc.Layout(1, halo=1)
    pipeline = dc.Pipeline(world).repeat(2, axis=0).reshard(ROWS, edged).tile(2)
    expected = np.tile(mine(world, X.repeat(2, axis=0), edged), 2)
    kind.verify(pipeline, mine(world, X, ROWS), expected)


def test_lengths_that_change_on_one_rank(world, last):
    for rows in (3, 3, 0, 5, 3):
        wholes = [X[: rows if rank == last else 2] for rank in range(world.size)]
        assert_same(world.reshard(wholes[world.rank], ROWS, COLUMNS), mine(world, np.concatenate(wholes), COLUMNS))


@pytest.mark.parametrize(
    ("source", "target", "error", "words"),
    [
        (dc.Layout(2), ROWS, ValueError, r"the source of x, Layout\(2\), cuts axis 2, which is out of range"),
        (ROWS, dc.Layout(0, ranks=[0, 99]), ValueError, "the target of x, .* has rank 99, but the group's ranks"),
        (ROWS, dc.Layout(0, -2, ranks=[[0]], halo=[1, 0]), ValueError, "cuts axis -2 twice"),
        (dc.Layout(None), ROWS, ValueError, "needs the whole tensor's shape"),
        (ROWS, dc.Layout(1, halo=2**62), ValueError, "the target of x, .* has halos that no array could hold"),
        (ROWS, dc.Layout(1, halo=2**40, periodic=True), ValueError, "wraps round an axis of 5 more than 64 times"),
        (ROWS, None, ValueError, "x has no target"),
        (ROWS, "rows", TypeError, "target must be a Layout"),
        (dc.Layout(0, shape=(1, 5)), ROWS, dc.MismatchError, r"but its layout has shape \(1, 5\)"),
        (dc.Layout(0, halo=4), ROWS, dc.MismatchError, "too short for its halos"),
    ],
)
def test_a_bad_layout(world, host, source, target, error, words):
    out = host.poisoned(X)
    with pytest.raises(error, match=words):
        world.reshard(X, source, target, out=out)
    assert_untouched(out)
    assert_still_works(world)


def test_ranks_that_do_not_fit_together(world, last):
    odd, others = world.rank == last, dc.Layout(0, ranks=range(last))
    for words, call in {
        "do not tile it: rank 0 has .* on axis 1": lambda: world.reshard(X[:, odd:], ROWS, COLUMNS),
        "the pieces of out do not tile it": lambda: world.reshard(X, ROWS, ROWS, out=X[odd:].copy()),
        f"rank {last} passes None, though it is in": lambda: world.reshard(None if odd else X, ROWS, ROWS),
        f"rank {last} passes a tensor, though it is not": lambda: world.reshard(X, others, ROWS),
        "disagree on the target of x": lambda: world.reshard(X, ROWS, COLUMNS if odd else ROWS),
        "disagree on the tensor": lambda: world.reshard(X.astype("float64") if odd else X, ROWS, ROWS),
        "disagree on the call": lambda: world.all_reduce(X) if odd else world.reshard(X, ROWS, ROWS),
    }.items():
        with pytest.raises(dc.MismatchError, match=words):
            call()
    assert_still_works(world)
