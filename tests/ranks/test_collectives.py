"""Every collective against the model. A tree of all dtypes goes in each call, dense and then in mixed layouts."""

import numpy as np
import pytest
from support.data import BFLOAT16, DTYPES_OF_OP, FLOATS, OPS, REDUCIBLE, batch, per_dtype, random_bits, values
from support.kinds import MIXED, address, assert_same
from support.ranks import check_call, model_of
from support.strategies import resized

pytestmark = pytest.mark.mpi

SHAPE = (7, 2, 5)
AXES = (0, 1, -1, None)


def few(shape, seed):
    return per_dtype(shape, [np.dtype("int8"), BFLOAT16, np.dtype("float64")], seed)


def lopsided(total, parts):
    """Lengths that `array_split` would not choose, with a zero where there is room."""
    return [total] if parts == 1 else [0] * (parts - 2) + [total - 1, 1]


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter", "reduce"])
def test_reductions_in_every_op_and_dtype(world, kind, name):
    for op, dtypes in DTYPES_OF_OP.items():
        check_call(world, kind, name, lambda rank, dtypes=dtypes: per_dtype((67,), dtypes, rank), op)


@pytest.mark.parametrize("name", ["all_gather", "all_to_all", "broadcast", "gather", "scatter"])
def test_moves_keep_every_bit_of_every_dtype(world, kind, name):
    def make(rank):
        return [values(SHAPE, bool, rank), *(random_bits(SHAPE, dtype, rank) for dtype in kind.dtypes[1:])]

    check_call(world, kind, name, make)


def test_every_layout(world, kind):
    """The same layout on all ranks, then on rank 0 alone."""
    for name in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all"):
        layouts = [*kind.layouts, *(layout if world.rank == 0 else "dense" for layout in kind.layouts)]
        check_call(world, kind, name, lambda rank: values((6, 5), seed=rank), layouts=layouts)
        for small in ((), (4,), (3, 1)):
            check_call(world, kind, name, lambda rank, s=small: np.broadcast_to(values(s, seed=rank), (3, 4)))


def test_cutting_on_every_axis(world, kind):
    for name in ("reduce_scatter", "scatter", "shard"):
        for axis in AXES:
            sizes = lopsided(np.size(np.empty(SHAPE), axis), world.size)
            check_call(world, kind, name, lambda rank: few(SHAPE, rank), axis=axis)
            check_call(world, kind, name, lambda rank: few(SHAPE, rank), axis=axis, sizes=sizes, layouts=(MIXED,))


def test_joining_on_every_axis(world, kind):
    for name in ("all_gather", "gather"):
        for axis in AXES:
            check_call(world, kind, name, lambda r, a=axis: few(resized(SHAPE, a or 0, (2 * r + 3) % 5), r), axis=axis)
        for axis in (0, 1, 3, -1, -4):
            check_call(world, kind, name, lambda rank: few(SHAPE, rank), axis=axis, stack=True)
        check_call(world, kind, name, lambda rank: few((), rank), stack=True)


def test_all_to_all_on_every_pair_of_axes(world, kind):
    for split_axis, concat_axis in [*np.ndindex(3, 3), (-1, -2), (None, None), (None, 0), (1, None)]:
        axes = {"split_axis": split_axis, "concat_axis": concat_axis}
        check_call(world, kind, "all_to_all", lambda rank: few(SHAPE, rank), **axes)
    for split_axis in (0, 1):
        axes = {"split_axis": split_axis, "concat_axis": 0}
        check_call(world, kind, "all_to_all", lambda rank: few((2 * rank + 1, 7), rank), **axes)


def test_all_to_all_with_sizes_that_differ_by_rank(world, kind):
    for turn in range(3):
        sizes = np.random.default_rng(turn).integers(0, 5, (world.size, world.size))
        sizes[:, turn % world.size] *= turn == 0  # From the second turn, one rank receives no rows.
        xs = [few((row.sum(), 3), rank) for rank, row in enumerate(sizes)]
        expected = model_of(world).all_to_all(xs, sizes_by_rank=sizes.tolist())
        mine = sizes[world.rank] if turn else sizes[world.rank].tolist()
        kind.verify(lambda x, n=mine, **out: world.all_to_all(x, sizes=n, **out), xs[world.rank], expected)


def test_every_root(world, kind):
    for root in range(world.size):
        check_call(world, kind, "reduce", lambda rank: few(SHAPE, rank), "max", root)
        check_call(world, kind, "gather", lambda rank: few((rank, 2), rank), root)
        for name in ("broadcast", "scatter"):
            check_call(world, kind, name, lambda rank: few(SHAPE, rank), root)
            check_call(world, kind, name, lambda rank, root=root: few(SHAPE, rank) if rank == root else None, root)


def test_out_is_ignored_away_from_the_root(world):
    for call in (world.reduce, world.gather):
        out = np.full(3, -1) if world.rank else None
        result = call(np.ones(1), out=out)
        assert world.rank == 0 or (result is None and out.tolist() == [-1] * 3)


def test_a_rank_with_no_data_passes_none(world, kind, last):
    for absent in (0, last):
        for name in ("all_gather", "gather"):
            check_call(world, kind, name, lambda r, absent=absent: None if r == absent else few((2, r + 1), r), axis=1)
    check_call(world, kind, "all_gather", lambda rank: few((2, 3), rank) if rank == last else None)
    assert world.all_gather(None) is None


def test_list_forms(world, kind):
    def odd(seed):
        return [None, few((seed, 2), seed), values((), "int16", seed), (batch([seed, 1]), [])][seed % 4]

    ranks = range(world.size)
    for shift in range(3):
        xs = [odd(rank + shift) for rank in ranks]
        kind.verify(world.all_gather_list, xs[world.rank], xs, same_kind=False)
        pieces = [[odd(3 * rank + to + shift) for to in ranks] for rank in ranks]
        kind.verify(world.all_to_all_list, pieces[world.rank], model_of(world).all_to_all_list(pieces), same_kind=False)
    check_call(world, kind, "all_gather_list", lambda rank: per_dtype((rank + 1, 3), kind.dtypes, rank))
    check_call(world, kind, "all_to_all_list", lambda rank: [few((rank, to + 1), (rank, to)) for to in ranks])
    for op in OPS:

        def make(rank, op=op):
            return [per_dtype((3 - to % 4, 5), DTYPES_OF_OP[op][-to - 4 :], (rank, to)) for to in ranks]

        check_call(world, kind, "reduce_scatter_list", make, op)


def test_dtype_is_the_result_type_of_real_floats(world, kind):
    some = [*FLOATS, np.dtype("int32"), np.dtype("complex64")]
    for dtype in FLOATS:
        for name, op in (("all_reduce", "mean"), ("reduce_scatter", "sum"), ("reduce", "prod")):
            dtypes = [own for own in some if own in DTYPES_OF_OP[op]]
            check_call(world, kind, name, lambda rank, d=dtypes: per_dtype((41,), d, rank), op, dtype=dtype)
        for name in ("all_gather", "gather", "shard"):
            check_call(world, kind, name, lambda r: per_dtype((9, 5), [*some, kind.dtypes[-1]], r), dtype=dtype, axis=1)
        check_call(world, kind, "reduce_scatter_list", lambda rank: [few((9,), rank)] * world.size, dtype=dtype)


def test_ways_to_name_a_dtype(world, torch_kind):
    import torch

    x = values((3,))
    for dtype in (BFLOAT16, BFLOAT16.type, "bfloat16", torch.bfloat16):
        assert_same(world.all_gather(torch_kind.make(x), dtype=dtype), np.tile(x.astype(BFLOAT16), world.size))


def test_empty_and_tiny_tensors(world, kind):
    tiny = [(0,), (1,), (2,), (5,), (1, 0, 2), (0, 3)]
    for name in (
        "all_reduce",
        "reduce",
        "reduce_scatter",
        "all_gather",
        "gather",
        "all_to_all",
        "broadcast",
        "scatter",
    ):
        check_call(world, kind, name, lambda rank: [values(shape, seed=rank) for shape in tiny])
        check_call(world, kind, name, lambda rank: values((1, 0, 2)))
    check_call(world, kind, "all_reduce", lambda rank: per_dtype((), REDUCIBLE, rank))
    for name in ("reduce_scatter", "all_gather", "scatter", "shard"):
        check_call(world, kind, name, lambda rank: values((), seed=rank), axis=None)


def test_uneven_lengths_by_example(world):
    ten_over = {1: [10], 2: [5, 5], 3: [4, 3, 3], 4: [3, 3, 2, 2], 5: [2] * 5}
    lengths = world.all_gather_object([len(world.reduce_scatter(np.ones(n))) for n in (10, 5, 2)])
    ten, five, two = map(list, zip(*lengths, strict=True))
    assert ten == ten_over.get(world.size, ten) and sum(ten) == 10
    assert world.size != 3 or (five, two) == ([2, 2, 1], [1, 1, 0])


def test_by_numel_fills_an_out_of_any_shape(world, kind):
    shapes = [(3, 7), (), (2, 2, world.size), (0, 2)]
    params = [values(shape, seed=1) for shape in shapes]
    for layout in ("dense", "transposed", MIXED):
        out = kind.poisoned(params, layout)
        assert world.all_gather(world.shard(kind.make(params, MIXED), axis=None), axis=None, out=out) is out
        assert_same(out, params)
        xs = [values((6, world.size), seed=rank) for rank in range(world.size)]
        expected = model_of(world, kind.on_gpu).reduce_scatter(xs, axis=None).reshape(2, 3)
        assert_same(
            world.reduce_scatter(kind.make(xs[world.rank]), axis=None, out=kind.poisoned(expected, layout)), expected
        )


def test_shard_views(world, kind):
    x = values((10, 6))
    for layout, axis in (("dense", None), ("dense", 0), ("transposed", 0), ("strided", 1)):
        given, expected = kind.make(x, layout), x.copy()
        view = world.shard({"w": given}, axis=axis, copy=False)["w"]
        model_view = model_of(world).shard([expected] * world.size, axis)
        assert kind.owns(view) and (world.rank or address(view) == address(given))
        assert_same(view, model_view)
        view[...] = model_view[...] = 0
        assert_same(given, expected)
    for layout, options in (("transposed", {"axis": None}), ("dense", {"dtype": "float16"})):
        with pytest.raises(ValueError, match="copy"):
            world.shard(kind.make(x, layout), copy=False, **options)


def test_shard_is_local(world):
    if world.rank == 0:
        assert_same(world.shard(np.arange(world.size)), np.arange(1))
        with pytest.raises(ValueError):
            world.shard(np.zeros(()))
    world.barrier()


def test_ragged_acts_as_an_array_of_sequences(world, kind):
    def uneven(rank):
        return {
            "tokens": batch([(rank + i) % 3 for i in range(2 * rank + 3)], seed=rank),
            "ids": values((4,), "int64", rank),
        }

    for name in ("all_gather", "gather", "all_to_all", "all_gather_list", "shard"):
        check_call(world, kind, name, uneven)
    for name in ("all_gather", "broadcast", "scatter"):
        check_call(world, kind, name, lambda rank: uneven(2) if rank == 0 else None)
    check_call(world, kind, "all_gather", lambda rank: batch([2] * rank, seed=rank), dtype=BFLOAT16)
    check_call(world, kind, "scatter", lambda rank: batch([1, 0, 3, 2]), sizes=lopsided(4, world.size))
    for lengths in ([1, 3, 0], [0, 2, 2]):  # The same shapes, so only the offsets tell the calls apart.
        check_call(world, kind, "all_to_all", lambda rank, n=lengths: batch(n if rank else [4, 0, 0], seed=rank))
    sizes = [[(rank + to) % 3 for to in range(world.size)] for rank in range(world.size)]
    xs = [batch(range(sum(row)), seed=rank) for rank, row in enumerate(sizes)]
    expected = model_of(world).all_to_all(xs, sizes_by_rank=sizes)
    kind.verify(lambda x, **out: world.all_to_all(x, sizes=sizes[world.rank], **out), xs[world.rank], expected)
