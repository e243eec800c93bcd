"""Structures, mixtures of kinds, and values that are not arrays."""

import collections

import numpy as np
import pytest
from support.data import BFLOAT16, values
from support.foreign import Foreign
from support.kinds import MIXED, assert_same
from support.ranks import check_call, model_of

import distcomm as dc

pytestmark = pytest.mark.mpi

NAMES = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "reduce", "gather", "scatter"]


def test_nested_structures(world, host):
    def make(rank):
        x, y = values((5, 2), seed=rank), values((3,), "int16", rank)
        return {"é": [x, None, (y, [], {})], 3: (x,), (1, "a"): {"": y, None: None}}

    for name in NAMES:
        check_call(world, host, name, make)


def test_empty_trees(world):
    for name in NAMES:
        for tree in (None, [], (), {}, {"a": [None, ()]}):
            assert getattr(world, name)(tree) == (None if world.rank and name in ("reduce", "gather") else tree)


def test_dicts_match_by_key(world, host):
    def make(rank):
        keys = ["a", "b", 1, (2,)]
        return {key: values((4,), seed=(rank, keys.index(key))) for key in keys[rank % 4 :] + keys[: rank % 4]}

    for name in NAMES:
        check_call(world, host, name, make)
    expected = model_of(world).all_reduce([make(rank) for rank in range(world.size)])
    assert list(world.all_reduce(make(world.rank))) == list(make(world.rank))
    assert_same(world.all_reduce(make(world.rank), out=host.poisoned(make(world.rank + 1))), expected)


def test_subclasses_of_containers(world):
    Pair = collections.namedtuple("Pair", "weight bias")
    result = world.all_reduce(collections.OrderedDict(layer=Pair(np.ones(2), 1)))
    assert (result["layer"].weight.tolist(), result["layer"].bias) == ([world.size] * 2, world.size)


def test_python_numbers(world):
    n = world.size
    result = world.all_reduce([world.rank, 0.5, world.rank == 0, 1j, 2**53 + 1])
    assert result == [sum(range(n)), n / 2, 1, n * 1j, n * (2**53 + 1)]
    assert [type(number) for number in result] == [int, float, int, complex, int]
    assert type(world.broadcast(2.5)) is float
    assert_same(world.all_gather(world.rank, stack=True), np.arange(n))
    assert_same(world.reduce_scatter(1, axis=None), np.array([n][world.rank :], np.int64))
    assert_same(world.all_reduce(np.float32(2)), np.array(2 * n, np.float32))


def test_a_mixed_list_keeps_each_dtype_and_alignment(world, kind):
    def make(rank):
        big = np.array([2**53 + 1 if rank == 0 else 0])
        return [values((3,), "int8", rank), values((4, 3), "float64", rank), values((5,), BFLOAT16, rank), big]

    for name in ("all_reduce", "reduce_scatter", "all_gather"):
        check_call(world, kind, name, make)


def test_memory_mapped_files(world, tmp_path):
    xs = [values((9, 4), seed=rank) for rank in range(world.size)]
    xs[world.rank].tofile(tmp_path / "x")
    out = np.memmap(tmp_path / "out", "float32", "w+", shape=(9, 4))
    world.all_reduce(np.memmap(tmp_path / "x", "float32", "r", shape=(9, 4)), out=out)
    assert_same(out, model_of(world).all_reduce(xs))


def test_host_and_other_tensors_in_one_tree(world, kind, host):
    xs = [[values((50, 3), seed=(rank, i)) for i in range(4)] for rank in range(world.size)]
    kinds = [host, kind, host, kind]
    for name in NAMES:
        expected = [getattr(model_of(world, k.on_gpu), name)([x[i] for x in xs]) for i, k in enumerate(kinds)]
        result = getattr(world, name)([k.make(x, MIXED) for k, x in zip(kinds, xs[world.rank], strict=True)])
        if expected[0] is not None:
            assert_same(result, expected)
            assert all(k.owns(tensor) for k, tensor in zip(kinds, result, strict=True))


def test_ranks_may_use_different_libraries(world, torch_kind):
    x = torch_kind.make(values((5,), seed=world.rank))
    expected = model_of(world, torch_kind.on_gpu).all_reduce([values((5,), seed=rank) for rank in range(world.size)])
    result = world.all_reduce(Foreign(x) if world.rank else x)
    assert_same(result, expected)
    assert type(result).__module__ == ("torch" if world.rank == 0 else "cupy" if torch_kind.on_gpu else "numpy")


def test_pytorchs_lazy_views(world, torch_kind):
    zs = [values((7,), "complex64", rank) for rank in range(world.size)]
    lazy = torch_kind.make(zs[world.rank]).conj() if world.rank == 0 else torch_kind.make(zs[world.rank].conj())
    logical, rank = [[z.conj(), -z.imag] for z in zs], model_of(world, torch_kind.on_gpu)
    assert_same(world.all_reduce([lazy, lazy.imag]), rank.all_reduce(logical))
    assert_same(world.all_gather([lazy, lazy.imag]), rank.all_gather(logical))


def test_pytorchs_autograd(world, torch_kind):
    import torch

    x = values((4,))
    weight = torch.nn.Parameter(torch_kind.make(x))
    with torch.no_grad():
        for async_op in (False, True):
            version = weight._version
            work = world.all_reduce(weight, "max", out=weight, async_op=async_op)
            assert (work.wait() if async_op else work) is weight and weight._version > version
    with pytest.raises(ValueError, match="no_grad"):
        world.all_reduce(weight, "max", out=weight)
    assert_same(weight.detach(), x)


def test_objects(world):
    def make(rank):
        return {"rank": rank, "set": {rank}, "text": "é" * 100_000 * rank, "type": ValueError}

    assert world.all_gather_object(make(world.rank)) == [make(rank) for rank in range(world.size)]
    assert world.all_gather_object(None) == [None] * world.size
    for root in range(world.size):
        assert world.broadcast_object(make(root) if world.rank == root else lambda: "ignored", root) == make(root)


def test_only_the_object_calls_unpickle(world, monkeypatch):
    import pickle

    def refuse(*args, **options):
        raise AssertionError("unpickled")

    tree, after = {("unseen", 1): [np.ones(2)]}, (world.rank + 1) % world.size
    with monkeypatch.context() as patch:
        for name in ("loads", "load", "Unpickler"):
            patch.setattr(pickle, name, refuse)
        assert_same(world.broadcast(None if world.rank else tree), tree)
        assert_same(world.all_gather_list(tree), [tree] * world.size)
        assert_same(world.sendrecv(tree, after, (world.rank - 1) % world.size), tree)


class Metrics(dict):
    def __init__(self, name="train", **items):
        super().__init__(**items)


class KeywordsOnly(dict):
    def __init__(self, **items):
        super().__init__(**items)


@pytest.mark.parametrize("subclass", [Metrics, KeywordsOnly])
def test_a_subclass_with_its_own_constructor(world, subclass):
    tree, other = subclass(a=np.ones(2), b=np.full(3, 2.0)), np.full(2, 10.0)
    expected = [{name: x * world.size for name, x in tree.items()}, other * world.size]
    assert_same(world.all_reduce([tree, other]), expected)
    assert_same(world.all_reduce([tree, other], async_op=True).wait(), expected)
    assert other.tolist() == [10, 10]
    assert world.all_reduce(tree, out=tree, async_op=True).wait() is tree
    assert_same(dict(tree), expected[0])


def test_short_lived_keys_and_arguments_never_share_a_plan(world):
    for step in range(8):
        keys = list(np.array([0.25, 0.5]))[:: -1 if step % 2 and world.rank else 1]
        assert world.all_reduce({key: float(key) for key in keys}) == {0.25: world.size / 4, 0.5: world.size / 2}
        assert list(world.broadcast({step + 0.5: None} if world.rank == 0 else None)) == [step + 0.5]
        x = np.ones(sum(range(1, world.size + 1)))
        work = world.reduce_scatter(x, sizes=range(world.size, 0, -1)[:: (-1) ** step], async_op=True)
        assert len(work.wait()) == (world.rank + 1 if step % 2 else world.size - world.rank)
        del work
    for factory in (list, int):
        assert world.all_reduce(collections.defaultdict(factory, a=1)).default_factory is factory
    for key in (np.int64(1), 1):
        assert type(next(iter(world.all_reduce({key: 1})))) is type(key)


def test_named_tuples_keep_their_fields(world):
    pair = collections.namedtuple("Pair", "a b")(1, 2)
    assert world.broadcast(pair if world.rank == 0 else None).b == 2
    if world.size > 1:
        with pytest.raises(dc.MismatchError, match="rank 0 has a tuple of a, b, rank 1 has a tuple of b, a"):
            world.all_reduce(collections.namedtuple("Pair", "b a")(2, 1) if world.rank else pair)


def test_a_view_of_a_matrix_by_numel(world):
    with pytest.warns(PendingDeprecationWarning):
        matrix = np.matrix(values((3, 4)))
    expected = np.array_split(values((3, 4)).ravel(), world.size)[world.rank]
    assert_same(world.shard(matrix, axis=None, copy=False), expected)
