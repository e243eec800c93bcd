"""Calls whose shapes change: the results are the model's, and ranks that are alike need not describe their calls."""

import collections
import gc
import weakref

import numpy as np
import pytest
from support.data import FLOAT8, values
from support.kinds import MIXED, assert_same, assert_untouched
from support.ranks import assert_still_works, model_of

import distcomm as dc

pytestmark = pytest.mark.mpi

X = values((6, 4))


def check(world, kind, name, xs, layout="dense", **options):
    expected, method = getattr(model_of(world), name)(xs, **options), getattr(world, name)
    x, out = kind.make(xs[world.rank], layout), kind.poisoned(expected)
    assert_same(method(x, **options), expected)
    assert_same(method(x, **options, out=out), expected)


@pytest.mark.parametrize("rows", [3, 50_001])
def test_lengths_that_vary_by_rank_and_by_call(world, host, rows):
    """The first rank's own shapes never change, so its cached plan is wrong for the others'."""
    for step in (0, 0, 2, 1, 2, 0, 3):
        xs = [
            {"h": values((rows + rank * step, 3), seed=rank), "ids": values((rank * step % 3, 2), "int8", rank)}
            for rank in range(world.size)
        ]
        for name in ("all_gather", "gather", "all_to_all"):
            check(world, host, name, xs, MIXED)


@pytest.mark.parametrize(
    "given_as", [list, tuple, np.array, lambda sizes: list(np.array(sizes)), lambda sizes: np.array(sizes, object)]
)
def test_tokens_routed_anew_in_each_call(world, given_as):
    for seed in range(8):
        counts = np.random.default_rng(seed).integers(0, 5 ** (seed % 7), (world.size, world.size))
        xs = [values((counts[rank].sum(), 2), seed=rank) for rank in range(world.size)]
        expected = np.concatenate([np.split(x, np.cumsum(row))[world.rank] for x, row in zip(xs, counts, strict=True)])
        assert_same(world.all_to_all(xs[world.rank], sizes=given_as(counts[world.rank].tolist())), expected)


def test_in_place(world):
    for length in (61, 400_003):
        xs = [values((length, 2), "int32", rank) for rank in range(world.size)]
        x, total = xs[world.rank].copy(), model_of(world).all_reduce(xs)
        shard = np.array_split(x, world.size)[world.rank]
        assert_same(world.all_gather(world.reduce_scatter(x, out=shard), out=x), total)
        assert_same(world.all_reduce(x, "max", out=x), total)


def test_async_and_traced_calls(world, shared_folder):
    with dc.init(trace=shared_folder / "trace.json") as traced:
        for group in (world, traced):
            for step in range(3):
                xs = [values((5 + rank * step,), seed=rank) for rank in range(world.size)]
                later = (world.rank + step) % 2
                result = group.all_gather(xs[world.rank], async_op=bool(later))
                assert_same(result.wait() if later else result, np.concatenate(xs))


def test_results_keep_the_trees_types(world, descriptions):
    for x in (
        collections.OrderedDict(b=X, a=X[0]),
        collections.defaultdict(list, {3: X, "é": [X[1], None, ()]}),
        ([X], {}, X.T),
    ):
        assert_same(world.all_reduce(x, "max"), x)
    assert not descriptions


def test_dicts_in_another_order_are_matched_by_key(world, last):
    x = collections.OrderedDict(a=X, b=X + 1)
    if world.rank == last:
        x.move_to_end("a")
    assert_same(world.all_reduce(x, "min"), x)


@pytest.mark.parametrize(
    ("name", "usual", "odd"),
    [
        ("all_gather", X.view("uint8").view(FLOAT8[0]), X[:5].view("uint8").view(FLOAT8[1])),
        ("all_gather", [X], (X[:5],)),
        ("all_gather", {1: X}, {"1": X[:5]}),
        ("all_gather", {1: X}, {True: X}),
        ("all_gather", [X, X[0]], [X[0], X]),
        ("all_to_all", X[:0], X[:0, :3]),
        ("all_reduce", X[0, 0, ...], X[0, :1]),
        ("all_reduce", [X, None], [None, X]),
        ("scatter", X, X[:, None]),
    ],
)
def test_a_difference_that_is_no_mere_length(world, last, name, usual, odd):
    with pytest.raises(dc.MismatchError):
        getattr(world, name)(odd if world.rank == last else usual)
    assert_still_works(world)


def test_an_out_that_fits_only_a_guess(world, host, last):
    x = X[: 5 + (world.rank == last)]
    out = host.poisoned(np.concatenate([x] * world.size) if world.rank == 0 else np.concatenate([X[:5]] * last + [X]))
    with pytest.raises(ValueError if world.rank == 0 else dc.PeerError, match="shapes must match"):
        world.all_gather(x, out=out)
    assert_untouched(out)
    assert_still_works(world)


@pytest.mark.parametrize("name", ["all_reduce", "all_gather"])
def test_layouts_that_differ_by_rank_need_no_description(world, host, last, descriptions, name):
    expected, odd = getattr(model_of(world), name)([X] * world.size), world.rank == last
    getattr(world, name)(X[0])  # The ranks of an earlier test may have differed.
    descriptions.clear()
    for given, wanted in (("dense", "dense"), ("dense", "strided"), ("padded", "dense"), ("transposed", "dense")):
        x, out = host.make(X, given if odd else "dense"), host.poisoned(expected, wanted if odd else "dense")
        assert_same(getattr(world, name)(x, out=out), expected)
    assert not descriptions


def test_ranks_that_differ_describe_a_call_only_once(world, last, descriptions):
    for _ in range(3):
        assert_same(world.all_gather(None if world.rank == last else X), np.concatenate([X] * last))
    assert len(descriptions) == 1


def test_ranks_that_are_alike_again_stop_describing_their_calls(world, host, last, descriptions):
    world.all_gather(None if world.rank == last else X[:1])
    descriptions.clear()
    for rows in range(71, 77):
        check(world, host, "all_gather", [values((rows, 3))] * world.size)
    assert len(descriptions) == 1


def test_objects_of_new_lengths(world):
    for step in (0, 1, 70_000, 1):
        expected = ["x" * (rank * step) for rank in range(world.size)]
        assert world.all_gather_object(expected[world.rank]) == expected


def test_a_pipeline_of_one_collective(world, descriptions):
    pipeline = dc.Pipeline(world).all_reduce("max")
    assert_same([pipeline(X), pipeline(X[0], async_op=True).wait()], [X, X[0]])
    assert not descriptions


def test_a_torch_dtype_that_dlpack_takes_for_another(world):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    x = torch.ones(4, dtype=torch.uint8)
    world.all_reduce(x)
    for length in (3, 4):
        with pytest.raises(TypeError, match="uint4 is not supported"):
            world.all_reduce(x[:length].view(torch.uint4))


def test_more_shapes_and_arguments_than_are_cached(world):
    for turn in range(2):
        for length in range(300):
            x = np.arange(length if world.rank else 7)
            assert len(world.all_gather(x)) == 7 + length * (world.size - 1)
            if turn:
                assert world.all_reduce(X, dtype=np.dtype("float64", metadata={})).dtype == np.float64


def test_a_cached_plan_keeps_no_tensor(world):
    x = {"w": X.copy()}
    references = [weakref.ref(tree["w"]) for tree in (x, world.all_reduce(x))]
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("piggyback", [1 << 10, 63 << 10])
def test_first_chunks_around_the_longest_that_a_header_carries(world, host, piggyback):
    for extra in (-1, 0, 1, 247, 248, 249, 256, 257):
        xs = [values((piggyback + extra,), "uint8", rank) for rank in range(world.size)]
        for name, layout in (("all_gather", "dense"), ("all_reduce", "dense"), ("all_gather", "strided")):
            check(world, host, name, xs, layout)


@pytest.mark.parametrize("length", [3, 100_003])
def test_a_mismatch_between_calls_that_are_new_to_all(world, host, last, length):
    x = values((length,), "int32" if world.rank == last else "float32")
    for name, result in (("all_reduce", x), ("all_gather", np.tile(x, world.size))):
        out = host.poisoned(result)
        with pytest.raises(dc.MismatchError):
            getattr(world, name)(x, out=out)
        assert_untouched(out)
    assert_still_works(world)
