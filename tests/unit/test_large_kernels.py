"""2^31 + 1 int8 through every kernel. A test holds up to 9 GB."""

import pytest
from support.large import N, assert_equal, period, poisoned, repeating

import distcomm as dc

pytestmark = pytest.mark.large

THIRD = N // 3


@pytest.fixture
def x(device_kind):
    return repeating(device_kind, period(0))


@pytest.mark.parametrize("join", [dc.concat, dc.concat_by_numel])
def test_concat(device_kind, x, join):
    out = join([x[:5], x, x[7:10]], out=poisoned(device_kind, N + 8))
    for found, expected in ((out[:5], x[:5]), (out[5:-3], x), (out[-3:], x[7:10])):
        assert_equal(found, expected)
    assert_equal(join([x[::-1]], out=out[:N]), x[::-1])


def test_split(device_kind, x):
    for split in (lambda out: dc.split(x, [-1, 1], out=out), lambda out: dc.split_by_numel(x, out=out)):
        head, tail = split([poisoned(device_kind, N - 1), poisoned(device_kind, 1)])
        assert_equal(head, x[:-1])
        assert_equal(tail, x[-1:])


@pytest.mark.parametrize("axis", [0, 1])
def test_stack_and_unstack(device_kind, x, axis):
    stacked = dc.stack([x, x[::-1]] if axis == 0 else [x, x], axis)
    rows = stacked.T if axis else stacked
    assert_equal(rows[0], x)
    assert_equal(rows[1], x if axis else x[::-1])
    del stacked, rows
    matrix = x.reshape(THIRD, 3) if axis else x.reshape(3, THIRD)
    for found, expected in zip(dc.unstack(matrix, axis), matrix.T if axis else matrix, strict=True):
        assert_equal(found, expected)


def test_tile_and_repeat(device_kind, x):
    out = dc.tile(x, 2, out=poisoned(device_kind, 2 * N))
    assert_equal(out[:N], x)
    assert_equal(out[N:], x)
    dc.repeat(x, 2, 0, out=out)
    assert_equal(out[::2], x)
    assert_equal(out[1::2], x)
    assert bool((dc.tile(x[:1], N, out=out[:N]) == x[0]).all())


def test_tile_grad(device_kind, x):
    rows, columns = x.reshape(3, THIRD), x.reshape(THIRD, 3)
    assert_equal(dc.tile_grad(x, (THIRD,), (3,)), rows[0] + rows[1] + rows[2])
    assert_equal(dc.tile_grad(columns, (THIRD, 1), (1, 3))[:, 0], columns[:, 0] + columns[:, 1] + columns[:, 2])
    assert_equal(dc.tile_grad(x, (N,), (1,)), x)


@pytest.mark.parametrize("width", [1, 3, 3 * 251])
def test_tile_grad_of_many_copies(x, width):
    copies = x[: N - N % width].reshape(-1, width)
    assert_equal(dc.tile_grad(copies, (1, width), (len(copies), 1))[0], copies.sum(0, dtype=x.dtype))


def test_sequences(device_kind, x):
    batches = [dc.Ragged(x, [0, N - 1, N]), dc.Ragged(x[:5], [0, 2, 5])]
    joined = dc.sequence_concat(batches)
    assert joined.offsets.tolist() == [0, N + 1, N + 5]
    for start, expected in ((0, x[:-1]), (N - 1, x[:2]), (N + 1, x[-1:]), (N + 2, x[2:5])):
        assert_equal(joined.values[start : start + len(expected)], expected)
    for found, expected in zip(dc.sequence_split(joined, batches), batches, strict=True):
        assert_equal(found.values, expected.values)
