"""Kernels on shapes and arguments that are new, or that make no sense."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import model
from support.data import values
from support.kinds import MIXED, assert_same

import distcomm as dc

PLAIN_CALLS = {
    "concat": lambda n: ([values((n, 3)), values((n, 0)), values((n, 2), seed=1)], -1),
    "concat_by_numel": lambda n: ([values((n, 3)), values(()), values((2, n), seed=1)],),
    "stack": lambda n: ([values((n, 3), seed=seed) for seed in range(3)], np.int64(1)),
    "unstack": lambda n: (values((2, n, 3)), 1),
    "split": lambda n: (values((2, n + 3)), [1, -1, 0, 2], 1),
    "tile": lambda n: (values((n, 3)), (2, 1, n % 3)),
    "repeat": lambda n: (values((n, 3)), n % 4, 0),
}


@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_new_shapes_in_every_call(host, name):
    for n in range(41, 53):
        x, *arguments = PLAIN_CALLS[name](n)
        expected, given = getattr(model, name)(x, *arguments), host.make(x, MIXED)
        assert_same(getattr(dc, name)(given, *arguments), expected)
        out = host.poisoned(expected)
        assert getattr(dc, name)(given, *arguments, out=out) is out
        assert_same(out, expected)


def test_split_by_numel_by_shapes_and_by_out(host):
    x = values((7, 41))
    expected = model.split_by_numel(x, [(2, 41), (), (204,)])
    assert_same(dc.split_by_numel(host.make(x), [(2, 41), (), 204]), expected)
    tree = {"a": expected[0], "b": (None, *expected[1:])}
    assert_same(dc.split_by_numel(host.make(x), out=host.poisoned(tree)), tree)


def test_more_shapes_than_are_cached():
    x = values((700, 2))
    for rows in [*range(700), *range(700)]:
        assert_same(dc.concat([x[:rows], x[1:3]]), np.concatenate([x[:rows], x[1:3]]))


SHAPES = st.lists(st.sampled_from([2, 2, 1, 4, 0]), max_size=3).map(tuple)
TENSORS = st.builds(values, SHAPES, st.sampled_from(["int16"] * 7 + ["float16"]))
TWINS = st.builds(lambda x, count: [x + at for at in np.arange(count, dtype=x.dtype)], TENSORS, st.integers(1, 3))
NUMBERS = st.integers(-3, 4) | st.sampled_from(
    [None, True, 1.0, np.int8(1), np.array([1]), np.timedelta64(1), "1", 1 << 62, 1 << 64]
)
ARGUMENTS = NUMBERS | st.lists(NUMBERS | SHAPES, max_size=3) | SHAPES
OTHER_TREES = st.lists(TENSORS | st.none() | TWINS, max_size=3) | st.dictionaries(st.integers(0, 2), TENSORS)
ARITIES = {"concat_by_numel": 0, "split_by_numel": 1, "split": 2, "repeat": 2}


@pytest.mark.parametrize("name", [*PLAIN_CALLS, "split_by_numel"])
@settings(max_examples=400)
@given(data=st.data())
def test_any_call_is_refused_or_gives_the_models_result(name, data):
    x = data.draw(TENSORS | TWINS)
    x = data.draw(st.just(x) | OTHER_TREES) if name in ("concat", "stack") else x
    arguments = [data.draw(st.integers(-1, 2) | ARGUMENTS) for _ in range(ARITIES.get(name, 1))]
    out = data.draw(st.none() | TENSORS | TWINS | OTHER_TREES)
    try:
        found = getattr(dc, name)(x, *arguments, out=out)
    except (ValueError, TypeError, MemoryError) as error:
        assert str(error).startswith(f"{name}: ")
        return
    if out is not None:  # By numel it may have any shape.
        assert found is out
    elif isinstance(x, list) and name not in ("concat", "stack", "concat_by_numel"):
        assert_same(found, [getattr(model, name)(tensor, *arguments) for tensor in x])
    else:
        assert_same(found, getattr(model, name)(x, *arguments))


class Count:
    value = 2

    def __index__(self):
        return self.value


@pytest.mark.parametrize("count", [Count(), np.array(2)])
def test_an_argument_that_changes_between_calls(count):
    assert_same(dc.repeat(np.arange(3), count, 0), np.arange(3).repeat(2))
    if isinstance(count, Count):
        count.value = 3
    else:
        count[...] = 3
    assert_same(dc.repeat(np.arange(3), count, 0), np.arange(3).repeat(3))


@pytest.mark.parametrize("axis", [np.timedelta64(1), np.array(1, object), np.float32(1), np.True_])
def test_an_axis_that_only_converts_to_an_integer(axis):
    with pytest.raises(TypeError, match="axis must be an integer"):
        dc.stack([values((2, 3))], axis)


def test_keys_that_differ_only_in_their_unit():
    for key in (np.timedelta64(1, "ns"), np.timedelta64(1, "ps")):
        assert [each.dtype for each in dc.tile({key: np.ones(1)}, 1)] == [key.dtype]
