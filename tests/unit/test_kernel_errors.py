"""Bad arguments and stated limits: a clear error, and nothing written."""

import numpy as np
import pytest
from support.data import FLOAT8, values
from support.kinds import assert_same, assert_untouched

import distcomm as dc

X = values((4, 6))
V, T = ValueError, TypeError
BAD_CALLS = {
    "no parts": (V, lambda: dc.split(X, 0)),
    "negative parts": (V, lambda: dc.split(X, -2)),
    "count does not divide": (V, lambda: dc.split(X, 3)),
    "sizes too small": (V, lambda: dc.split(X, [1, 2])),
    "sizes too large": (V, lambda: dc.split(X, [5, -1])),
    "no sizes": (V, lambda: dc.split(X, [])),
    "two rests": (V, lambda: dc.split(X, [-1, -1])),
    "negative size": (V, lambda: dc.split(X, [6, -2])),
    "fractional count": (T, lambda: dc.split(X, 2.0)),
    "split of 0-d": (V, lambda: dc.split(np.zeros(()), 1)),
    "unstack axis": (V, lambda: dc.unstack(X, 2)),
    "unstack negative axis": (V, lambda: dc.unstack(X, -3)),
    "unstack of 0-d": (V, lambda: dc.unstack(np.zeros(()))),
    "fractional axis": (T, lambda: dc.unstack(X, 1.0)),
    "concat of nothing": (V, lambda: dc.concat([])),
    "concat of 0-d": (V, lambda: dc.concat([np.zeros(()), np.zeros(())])),
    "concat shapes": (V, lambda: dc.concat([X, X[:, :5]])),
    "concat empty shapes": (V, lambda: dc.concat([X, X[:0, :5]])),
    "concat dimensions": (V, lambda: dc.concat([X, X[0]])),
    "concat axis": (V, lambda: dc.concat([X, X], 2)),
    "concat dtypes": (T, lambda: dc.concat([X, X.view("int32")])),
    "stack of nothing": (V, lambda: dc.stack([])),
    "stack shapes": (V, lambda: dc.stack([X, X.T])),
    "stack axis": (V, lambda: dc.stack([X, X], 3)),
    "stack dtypes": (T, lambda: dc.stack([X, X.astype("float64")])),
    "numel dtypes": (T, lambda: dc.concat_by_numel([X, X.view("int32")])),
    "numel into empty": (V, lambda: dc.concat_by_numel([X[0, :3]], out=np.empty(0, "float32"))),
    "numel from empty": (V, lambda: dc.concat_by_numel([X[:0]], out=np.empty(3, "float32"))),
    "numel from nothing": (V, lambda: dc.concat_by_numel([], out=np.empty(3, "float32"))),
    "numel count": (V, lambda: dc.split_by_numel(X, [(5, 5)])),
    "numel of empty": (V, lambda: dc.split_by_numel(X[:0], [(3,)])),
    "numel to empty": (V, lambda: dc.split_by_numel(X, [(0,)])),
    "numel to nothing": (V, lambda: dc.split_by_numel(X, [])),
    "numel to no out": (V, lambda: dc.split_by_numel(X, out=[])),
    "numel negative shape": (V, lambda: dc.split_by_numel(X, [(-4, -6)])),
    "numel without shapes": ((V, T), lambda: dc.split_by_numel(X)),
    "negative repeats": (V, lambda: dc.tile(X, (2, -1))),
    "fractional repeats": (T, lambda: dc.tile(X, (2, 1.5))),
    "negative count": (V, lambda: dc.repeat(X, -1, 0)),
    "repeat axis": (V, lambda: dc.repeat(X, 2, 2)),
    "several counts": (T, lambda: dc.repeat(X, [1, 2, 1, 2], 0)),
    "tile_grad shape": (V, lambda: dc.tile_grad(X, (2, 3), (2, 3))),
    "tile_grad same count": (V, lambda: dc.tile_grad(X, (3, 2), (2, 2))),
    "tile_grad negative": (V, lambda: dc.tile_grad(X, (-2, 3), (-2, 2))),
    "tile_grad float8": (T, lambda: dc.tile_grad(X.astype(FLOAT8[0]), (2, 3), (2, 2))),
    "a string": (T, lambda: dc.tile("text", 2)),
    "a set": (T, lambda: dc.tile({1.0}, 2)),
    "None to join": ((V, T), lambda: dc.concat([X, None])),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_arguments(case):
    error, call = BAD_CALLS[case]
    with pytest.raises(error):
        call()


@pytest.mark.parametrize(
    ("call", "good", "bad"),
    [(dc.split, 2, 2.0), (dc.unstack, 1, 1.0), (dc.tile, (2, 1), (2.0, 1))],
    ids=["split", "unstack", "tile"],
)
def test_a_cached_call_does_not_let_an_equal_float_through(call, good, bad):
    call(X, good)
    with pytest.raises(TypeError):
        call(X, bad)


@pytest.mark.parametrize("dtype", [object, "i4,O", "V0"])
def test_dtypes_without_plain_bytes_are_refused(dtype):
    with pytest.raises(TypeError, match="dtype"):
        dc.tile(np.zeros(3, dtype), 2)


def test_a_message_gives_the_call_the_path_and_the_value():
    with pytest.raises(ValueError, match=r"split.*fc\.weight.*\b7\b"):
        dc.split({"fc.bias": values((4,)), "fc.weight": values((7, 2))}, 2)


def test_a_bad_out_is_refused_and_nothing_is_written(kind):
    x, good = kind.make([X, X]), np.tile(X, 2)
    for error, like in [
        (V, [good, good[:3]]),
        (V, [good, good.T]),
        (V, [good, good.ravel()]),
        (T, [good, good.astype("float64")]),
        (T, [good, good.view("int32")]),
        ((V, T), [good]),
        ((V, T), [good, good, good]),
        ((V, T), [good, None]),
        ((V, T), {0: good, 1: good}),
        ((V, T), good),
    ]:
        out = kind.poisoned(like)
        with pytest.raises(error):
            dc.tile(x, 2, out=out)
        assert_untouched(out)


def test_an_out_must_be_writable():
    out = np.empty((4, 6), "float32")
    dc.tile(X, 1, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"read-only|writable"):
        dc.tile(X, 1, out=out)
    for number in (1.0, np.float64(1)):
        with pytest.raises((V, T)):
            dc.tile(np.zeros(()), (), out=number)


def nested(x, depth):
    for _ in range(depth):
        x = [x]
    return x


def test_tree_depth():
    assert_same(dc.tile(nested(X, 60), 1), nested(X, 60))
    loop, ring = [], {}
    loop.append(loop)
    ring["next"] = [X, ring]
    for tree in (nested(X, 70), nested(X, 2000), loop, ring):
        with pytest.raises(ValueError, match="64"):
            dc.tile(tree, 1)


def test_dimensions(host):
    x = values((2,) * 5 + (1,) * 26 + (3,))
    assert_same(dc.concat([host.make(x, "transposed"), x], -1), np.concatenate([x, x], -1))
    assert_same(dc.tile(x, (2,) * 3 + (1,) * 28 + (2,)), np.tile(x, (2,) * 3 + (1,) * 28 + (2,)))
    for call in (lambda: dc.concat([x[None]]), lambda: dc.stack([x]), lambda: dc.tile(X, (1,) * 33)):
        with pytest.raises(ValueError, match="32"):
            call()


def test_many_axes_that_cannot_be_merged(device_kind):
    x = values((2,) * 9, "uint8")
    assert_same(dc.tile(device_kind.make(x, "transposed"), (2,) * 9), np.tile(x, (2,) * 9))


@pytest.mark.parametrize("count", [2**50, 2**62, 2**64, 2**100])
def test_a_result_too_large_to_allocate(count):
    for call in (lambda: dc.tile(X, (count, 1)), lambda: dc.repeat(X, count, 0)):
        with pytest.raises((ValueError, MemoryError)):
            call()
