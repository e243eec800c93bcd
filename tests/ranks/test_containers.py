"""Mappings and dataclasses as containers, dtypes that can only be moved, and ranks that have no neighbour."""

import copy
import dataclasses
import pickle
from collections import UserDict
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import BFLOAT16, Batch, values
from support.kinds import assert_same
from support.ranks import assert_still_works, model_of

import distcomm as dc

pytestmark = pytest.mark.mpi


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    features: object
    labels: object = None


class Settings(UserDict):
    def __init__(self, name, **items):
        super().__init__(items)


@pytest.mark.parametrize("async_op", [False, True])
def test_results_keep_their_containers(world, async_op):
    xs = [values((rank + 1, 2), seed=rank) for rank in range(world.size)]
    x, whole = xs[world.rank], np.concatenate(xs)
    tree = Sample(UserDict(a=MappingProxyType({"b": x})), [Sample(x), Settings("name", c=x)])
    for _ in range(2):
        found = world.all_gather(tree, async_op=async_op)
        found = found.wait() if async_op else found
        inner, rest = found.features["a"], found.labels
        assert list(map(type, (found, found.features, inner, *rest))) == [
            Sample,
            UserDict,
            MappingProxyType,
            Sample,
            dict,
        ]
        assert_same([inner["b"], rest[0].features, rest[0].labels, rest[1]["c"]], [whole, whole, None, whole])
    assert tree.labels[0].features is x


def test_as_out_in_a_bound_step_and_as_layouts(world):
    x, out = Sample(np.ones(world.size)), Sample(np.zeros(world.size))
    step = dc.Pipeline(world).all_reduce().bind(x, out=out)
    x.features[:] = 2
    assert step() is out and (out.features == 2 * world.size).all()
    assert world.reshard(x, Sample(dc.Layout()), Sample(dc.Layout(0))).features.tolist() == [2]
    assert np.shares_memory(world.shard(x, copy=False).features, x.features)


def test_a_bound_step_writes_the_callers_own_tensors(world):
    class Copying(UserDict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value.copy())

    x, out = Sample(np.ones(1)), Copying(features=np.zeros(1))
    pipeline = dc.Pipeline(world).all_reduce()
    pipeline.bind({"features": x.features}, out=out)()
    assert out["features"] == pipeline.bind(x)().features == world.size


def test_a_rank_that_passes_none_gets_a_dict(world):
    found = world.broadcast(None if world.rank else Sample(1.5))
    assert found == ({"features": 1.5, "labels": None} if world.rank else Sample(1.5))


def test_what_is_no_tree(world):
    loop = UserDict()
    loop["self"] = loop
    for x, words in [
        ((each for each in [1.0]), r"generator.*list\("),
        ({"a": 1}.values(), r"list\("),
        (Sample("text"), r'x\["features"\]: a str'),
        (loop, "contains itself"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            world.all_reduce(x)
    assert_still_works(world)


OTHER_DTYPES = [
    *map(np.dtype, ["U3", "S5", "S5000", "V32", "datetime64[ms]", ">m8[s]", "u1,f8", np.longdouble]),
    np.dtype([("id", ">i2"), ("inner", [("v", BFLOAT16, (3,)), ("é", "U1")])]),
]


def records(shape, dtype, seed):
    count = int(np.prod(shape)) * dtype.itemsize
    return np.random.default_rng(seed).integers(256, size=count, dtype=np.uint8).view(dtype).reshape(shape)


def raw(x):
    """NumPy's own copies may skip padding or change the order of bytes, so the model gets plain bytes."""
    return x.view(f"V{x.itemsize}")


@given(
    dtype=st.sampled_from(OTHER_DTYPES),
    rows=st.sampled_from([0, 1, 5, 150]),
    axis=st.sampled_from([0, 1, None]),
    name=st.sampled_from(["all_gather", "all_to_all", "scatter", "shard"]),
    strided=st.booleans(),
)
def test_other_dtypes_can_be_moved(world, dtype, rows, axis, name, strided):
    xs = [records((rows, 3), dtype, rank) for rank in range(world.size)]
    xs = [x[::-1, ::2] if strided else x for x in xs]
    options = {"split_axis": axis, "concat_axis": axis} if name == "all_to_all" else {"axis": axis}
    expected = getattr(model_of(world), name)(list(map(raw, xs)), **options)
    x = None if name == "scatter" and world.rank else [xs[world.rank], np.arange(3)[:, None]]
    found = getattr(world, name)(x, **options)[0]
    assert found.dtype == dtype
    assert_same(raw(found), expected)


@pytest.mark.parametrize("dtype", OTHER_DTYPES, ids=str)
def test_other_dtypes_in_messages_and_kernels(world, dtype):
    before = (world.rank - 1) % world.size
    x, theirs = (records((7, 2), dtype, rank) for rank in (world.rank, before))
    found = world.sendrecv([np.ones(3, np.uint8), x.T], (world.rank + 1) % world.size, before)[1]
    assert found.dtype == dtype
    assert_same(raw(found), raw(theirs).T)
    fused = dc.Pipeline(world).tile((1, 2)).broadcast().unstack(1)(x)
    assert_same(raw(fused[3]), raw(records((7, 2), dtype, 0))[:, 1])
    batch = dc.Ragged.from_lengths(x[:, 0], [3, 4])
    joined = dc.sequence_concat([batch, batch])
    assert_same(
        dc.Ragged(raw(joined.values), joined.offsets), Batch(raw(x)[[0, 1, 2] * 2 + [3, 4, 5, 6] * 2, 0], [6, 8])
    )


def test_a_halo_past_the_edge_is_an_empty_string(world):
    found = world.reshard(np.array(["ab"] * world.size), dc.Layout(), dc.Layout(0, halo=1))
    assert found.tolist() == ["", *["ab"] * world.size, ""][world.rank : world.rank + 3]


def test_other_dtypes_must_agree_and_cannot_be_reduced(world, last):
    for dtypes in (("U1", "U2"), ("M8[s]", "M8[ms]"), ([("a", "i4")], [("b", "i4")]), ("M8[s]", "i8")):
        with pytest.raises(dc.MismatchError):
            world.all_gather(np.zeros(2, dtypes[world.rank == last]))
    with pytest.raises(TypeError, match="moved but not reduced"):
        world.all_reduce(np.zeros(2, "m8[s]"))


@pytest.mark.parametrize("async_op", [False, True])
def test_none_is_no_neighbour(world, async_op):
    after, before = world.rank + 1 if world.rank + 1 < world.size else None, world.rank - 1 if world.rank else None
    out = np.array([-1])
    for result, expected in [
        (world.sendrecv(np.array([world.rank]), after, before, out=out, async_op=async_op), out),
        (world.recv(None, out=out, async_op=async_op), out),
        (world.recv(None, async_op=async_op), None),
        (world.send(out, None, async_op=async_op), None),
    ]:
        assert (result.wait() if async_op else result) is expected
    assert out.tolist() == [world.rank - 1]


def test_a_group_is_shared_by_copies_and_cannot_be_pickled(world):
    assert copy.deepcopy({"group": world})["group"] is copy.copy(world) is world
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(world)
