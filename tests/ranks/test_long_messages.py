"""Messages that span many chunks, and what they cost in memory."""

import functools

import numpy as np
import pytest
from support.data import BFLOAT16, values
from support.kinds import MIXED, assert_same
from support.memory import MIB, measures_memory, peak_growth, resident
from support.ranks import check_call, model_of
from support.tunings import TUNINGS

import distcomm as dc
from distcomm.host import tuning

pytestmark = pytest.mark.mpi

# About 4 MB. The odd sizes make chunks end inside rows, and next to tensors of another item size.
TENSORS = [
    ((3, 1), "int8"),
    ((701, 433), "float32"),
    ((100_003, 3), BFLOAT16),
    ((1, 1), "float64"),
    ((7, 9001), "complex128"),
    ((0, 5), "float32"),
    ((211, 37, 41), "uint8"),
    ((2, 50_021), "float64"),
]


@functools.cache
def long_tree(rank):
    return [values(shape, dtype, (rank, i)) for i, (shape, dtype) in enumerate(TENSORS)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("all_reduce", {}),
        ("all_reduce", {"dtype": "float32"}),
        ("reduce_scatter", {"axis": None}),
        ("reduce_scatter", {"axis": 1, "dtype": "float16"}),
        ("reduce", {}),
        ("all_gather", {"axis": None, "dtype": "bfloat16"}),
        ("all_gather", {"axis": -1, "stack": True}),
        ("gather", {"axis": 1}),
        ("all_to_all", {"split_axis": 1}),
        ("broadcast", {}),
        ("scatter", {}),
    ],
    ids=str,
)
def test_long_mixed_trees(world, device_kind, name, options):
    check_call(world, device_kind, name, long_tree, **options)


@pytest.mark.parametrize(
    ("dtype", "op", "result"),
    [
        ("float32", "mean", None),
        ("float32", "sum", "float16"),
        ("bfloat16", "sum", None),
        ("float16", "sum", "float64"),
        ("int8", "sum", None),
        ("int64", "max", None),
        ("complex64", "sum", None),
        ("complex128", "prod", None),
    ],
)
def test_reductions_of_many_lengths_over_several_chunks(world, dtype, op, result):
    """A pair folds one chunk while it packs the next, so pieces end wherever a tensor of either does."""
    if world.size > 3:
        pytest.skip("slow, and more ranks add nothing to it")
    lengths = np.random.default_rng(0).choice([1, 7, 33, 64, 1001, 30_011], 90)
    xs = [[values((n,), dtype, (rank, i)) for i, n in enumerate(lengths)] for rank in range(world.size)]
    mine, model = [x.copy() for x in xs[world.rank]], model_of(world)
    mine[45] = np.repeat(mine[45], 2)[::2]
    assert_same(world.reduce_scatter(mine, op, dtype=result), model.reduce_scatter(xs, op, dtype=result))
    assert_same(
        world.all_reduce(mine, op, dtype=result, out=None if result else mine), model.all_reduce(xs, op, dtype=result)
    )


@pytest.mark.parametrize("name", ["all_gather", "all_to_all", "all_reduce", "broadcast"])
@pytest.mark.parametrize("strided", ["nothing", "an input", "an output"])
def test_hundreds_of_tensors_in_a_chunk(world, name, strided):
    """More than one call of a loop takes, and then long ones, which a pair moves while it packs the next chunk."""
    draw = np.random.default_rng(0).choice
    lengths = [*draw([1, 3, 31, 32, 33, 100], 600), *draw([1, 65, 1001, 30_011], 60)]
    xs = [[values((n * world.size,), "int16", (rank, i)) for i, n in enumerate(lengths)] for rank in range(world.size)]
    expected = getattr(model_of(world), name)(xs)
    mine, out = list(xs[world.rank]), [np.full_like(x, -1) for x in expected]
    if strided != "nothing":
        side = mine if strided == "an input" else out
        side[630] = np.repeat(side[630], 2)[::2]
    assert_same(getattr(world, name)(mine, out=out), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("all_gather", {"dtype": "float16"}),
        ("reduce_scatter", {"dtype": "float64"}),
        *((name, {}) for name in ("all_gather", "all_reduce", "reduce", "broadcast", "gather", "scatter")),
    ],
    ids=str,
)
def test_long_tensors_between_short_ones(world, host, name, options):
    """Over MPI, 32 or 512 KiB of one tensor get a chunk of their own. Ranks must cut alike, whatever their layouts."""
    if world.size > 3:
        pytest.skip("slow, and more ranks add nothing to it")
    lengths = [5, 8191, 8192, 1, 0, 131_071, 131_072, 131_072, 3, 270_337, 7]

    def tree(rank):
        unequal = 9000 * rank * name.endswith("gather")
        floats = [values(((n + unequal) * world.size,), "float32", (rank, i)) for i, n in enumerate(lengths)]
        return [*floats, values((600_000 * world.size,), "int16", rank), values((world.size,), "int16", rank)]

    xs = [tree(rank) for rank in range(world.size)]
    expected = getattr(model_of(world), name)(xs, **options)
    mine = [np.repeat(x, 2)[::2] if (i + world.rank) % 3 == 0 else x for i, x in enumerate(xs[world.rank])]
    call = functools.partial(getattr(world, name), **options)
    for _ in range(2):
        assert_same(call(mine, out=None if expected is None else host.poisoned(expected)), expected)
    assert_same(call({("planned",): mine}), None if expected is None else {("planned",): expected})


def test_fused_stages_do_not_move_the_ends_of_chunks(world):
    """Only one rank's long tensor is made of pieces, of which some are long too."""
    xs = [[values((n,), "int32", (rank, n)) for n in (3, 140_000, 9000, 200_000)] for rank in range(world.size)]
    joined = [np.concatenate(x) for x in xs]
    result = world.all_gather(joined[world.rank]) if world.rank else dc.Pipeline(world).concat().all_gather()(xs[0])
    assert_same(result, np.concatenate(joined))


@pytest.mark.parametrize(
    ("rows", "dtype", "result"), [(150, "float32", None), (150, "float16", "float64"), (1900, "float32", None)]
)
def test_long_rows_of_strided_tensors(world, rows, dtype, result):
    """Loops use such rows where they lie, and chunks end inside them. The largest go past the cache."""
    if rows > 150 and world.size > 2:
        pytest.skip("slow, and more ranks add nothing to it")
    model, width = model_of(world), 1031 * world.size
    xs = [[values((rows, width), dtype, (rank, 0)), values((3, width), dtype, (rank, 1))] for rank in range(world.size)]

    def padded(tree):
        return [np.pad(x, ((0, 0), (3, 2)))[::-1].copy()[::-1, 3:-2] for x in tree]

    for name, options in (
        ("all_reduce", {"dtype": result}),
        ("reduce_scatter", {"axis": 1, "dtype": result}),
        ("all_gather", {"axis": 1, "dtype": result}),
        ("all_to_all", {"split_axis": 1}),
    ):
        expected = getattr(model, name)(xs, **options)
        out = padded([np.full_like(x, -1) for x in expected])
        assert_same(getattr(world, name)(padded(xs[world.rank]), out=out, **options), expected)
    mine = padded(xs[world.rank])
    assert_same(world.all_reduce(mine, out=mine), model.all_reduce(xs))


def test_results_that_outgrow_the_cache(world):
    """Most processors write these past it."""
    index = np.arange(2_000_003, dtype="int32")
    tree = [index[start:] * (world.rank + 1) for start in (0, 1, 1_999_000)]
    total = [index[start:] * (world.size * (world.size + 1) // 2) for start in (0, 1, 1_999_000)]
    assert_same(world.all_reduce(tree), total)
    assert_same(world.all_gather(world.reduce_scatter(tree)), total)


def test_ranks_with_very_unequal_loads(world, device_kind):
    def load(rank):
        return values((700_001 if rank == world.size - 1 else rank,), "int32", rank)

    ranks = range(world.size)
    check_call(world, device_kind, "all_gather", load)
    check_call(world, device_kind, "all_to_all_list", lambda r: [load((r + to) % world.size) for to in ranks])
    check_call(world, device_kind, "reduce_scatter_list", lambda r: [load(to) + r for to in ranks])


def test_lengths_around_powers_of_two(world, device_kind):
    xs = [values((2**20 + 1,), "uint8", rank) for rank in range(world.size)]
    mine, total = device_kind.make(xs[world.rank]), model_of(world).all_reduce(xs)
    for length in (2**power + nudge for power in range(6, 21) for nudge in (-1, 0, 1)):
        assert_same(world.all_reduce(mine[:length]), total[:length])
        assert_same(world.all_gather(mine[:length]), np.concatenate([x[:length] for x in xs]))


def test_streamed_shards_at_every_distance_within_a_page(world, host):
    """A pair writes both shards past the cache in one loop, each in whole lines, and the two kept apart."""
    if world.size > 2:
        pytest.skip("slow, and only a pair has that loop")
    lengths = [*range(1, 700, 13), *(20 * 4096 + more for more in range(-330, 330, 5))]
    xs = [[values((n,), "uint8", (rank, n)) for n in lengths] for rank in range(world.size)]
    expected = model_of(world).all_gather(xs)
    assert_same(world.all_gather(xs[world.rank], out=host.poisoned(expected)), expected)


@pytest.mark.parametrize("name", ["all_gather", "all_reduce"])
def test_results_in_pages_never_touched(world, name):
    """Huge pages are left to their faults, small ones are mapped ahead, and neither is written past the cache."""
    if world.size > 3:
        pytest.skip("slow, and more ranks add nothing to it")
    xs = [[values((n,), "uint8", (rank, n)) for n in (34 * MIB + 1, 40_000, 3 * MIB)] for rank in range(world.size)]
    expected = getattr(model_of(world), name)(xs)
    assert_same(getattr(world, name)(xs[world.rank]), expected)
    assert_same(getattr(world, name)({("planned",): xs[world.rank]}), {("planned",): expected})
    assert_same(getattr(world, name)(xs[world.rank], out=[np.empty_like(each) for each in expected]), expected)


@pytest.mark.parametrize(
    ("first", "others"), [("default", "default"), ("amd", "amd"), ("amd-large-cache", "default"), ("default", "amd")]
)
def test_lengths_around_the_ends_of_messages(world, monkeypatch, first, others):
    """Between hosts, chunks are cut into messages of 63 KiB, of which the last may take 256 bytes more.

    By default, a chunk of 384 KiB or more goes whole. Hosts may differ in their tunings.
    """
    monkeypatch.setattr(tuning, "current", TUNINGS[others if world.rank else first])
    xs = [values((1_700_000,), "uint8", rank) for rank in range(world.size)]
    ends = (63, 2 * 63, 384, 63 + 384, 512, 16 * 63, 17 * 63)
    with world.split(0) as group:
        for length in (kib * 1024 + more for kib in ends for more in (-1, 0, 1, 256, 257)):
            assert_same(group.all_gather(xs[world.rank][:length]), np.concatenate([x[:length] for x in xs]))
            assert_same(group.broadcast(xs[world.rank][:length]), xs[0][:length])


@pytest.mark.parametrize("name", ["all_gather", "broadcast", "all_reduce", "reduce_scatter"])
@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_strided_inputs_around_the_end_of_the_header(world, host, name, dtype):
    """Between hosts, a repeated call packs its first 63 KiB before the ranks agree, and the rest after."""
    for nbytes in (63 << 10, (63 << 10) + 256, (63 << 10) + 264, 200_000, 700_000):
        xs = [values((nbytes // np.dtype(dtype).itemsize, 2), dtype, rank)[:, 1] for rank in range(world.size)]
        expected = getattr(model_of(world), name)(xs)
        for _ in range(2):
            assert_same(getattr(world, name)(xs[world.rank], out=host.poisoned(expected)), expected)


def test_thousands_of_small_tensors(world, device_kind):
    """Their description alone spans several chunks."""
    xs = [values((3000, 7), seed=rank) for rank in range(world.size)]
    matrix, out = device_kind.make(xs[world.rank]), device_kind.poisoned(xs[0])
    names = [f"layers.{i}.attention.output.weight" for i in range(3000)]
    world.all_reduce(dict(zip(names, matrix, strict=True)), out=dict(zip(names, out, strict=True)))
    assert_same(out, model_of(world, device_kind.on_gpu).all_reduce(xs))
    tree = dict(zip(names, xs[0], strict=True))
    assert_same(world.broadcast(None if world.rank else tree), tree)


@pytest.mark.gpu
def test_more_than_a_gpu_staging_buffer_holds(world):
    import cupy

    n = 80_000_003
    index = cupy.arange(n, dtype="int32")
    x = index * (world.rank + 1)
    index *= world.size * (world.size + 1) // 2
    assert bool((world.all_reduce(x) == index).all())
    assert bool((world.all_gather(world.reduce_scatter(x)) == index).all())
    before = (world.rank - 1) % world.size
    arrived = world.sendrecv(x, (world.rank + 1) % world.size, before)
    assert bool((arrived == x // (world.rank + 1) * (before + 1)).all())
    small = (index % 61).astype("float16")
    assert bool((world.all_reduce(small, dtype="float64") == small * world.size).all())


@measures_memory
def test_no_fused_buffer_is_built(world):
    x = [np.full(2 * MIB, world.rank + i, "float32") for i in range(8)]
    shards = world.shard(x)

    def step():
        world.reduce_scatter(x, out=shards)
        world.all_gather(shards, out=x)
        world.all_reduce(x, "max", out=x)

    assert peak_growth(step) <= 32 * MIB
    assert [t[-1] for t in x] == [sum(range(i, i + world.size)) for i in range(8)]


@measures_memory
@pytest.mark.parametrize("strided_out", [False, True], ids=["dense out", "strided out"])
def test_memory_levels_off_when_sizes_vary(world, strided_out):
    if world.size > 3:
        pytest.skip("slow, and the plan cache is the same on any number of ranks")
    x, out, levels = np.ones(60_000, "int32"), np.zeros(120_000, "int32")[::2], []
    for n in range(1000):
        assert world.all_reduce(x[: 50_000 + n], out=out[: 50_000 + n] if strided_out else None)[-1] == world.size
        if n in (499, 999):
            levels.append(resident())
    assert levels[1] - levels[0] < 8 * MIB


def test_one_ranks_shape_changes_between_equal_calls(world, device_kind):
    for name in ("all_gather", "all_to_all", "all_gather_list", "gather"):
        for length in (4, 4, 7, 4, 0, 7):

            def make(rank, length=length):
                return values((length if rank == world.size - 1 else 4, 2), seed=rank)

            check_call(world, device_kind, name, make, layouts=("dense",))
    for name in ("broadcast", "scatter"):
        for x in (values((4,)), values((4,), "int32"), values((2, 2)), [values((4,))], values((4,))):
            check_call(world, device_kind, name, lambda rank, x=x: None if rank else x, layouts=(MIXED,))


def test_one_rank_forgets_its_plans(world):
    """Caches are bounded, and ranks fill them at different rates."""
    x = np.arange(4000)
    for _ in range(2):
        assert_same(world.all_gather(x[: world.rank]), np.concatenate([x[:rank] for rank in range(world.size)]))
        for n in range(0 if world.rank else 1100):
            world.shard(x[:n])
