"""2^31 + 1 int8 through every collective, on the transport that the settings choose. A rank holds up to 5 GB."""

import numpy as np
import pytest
from support.large import N, assert_repeats, period, poisoned, repeating

pytestmark = [pytest.mark.mpi, pytest.mark.large]


@pytest.fixture
def x(world, device_kind):
    return repeating(device_kind, period(world.rank))


def total(world):
    return np.sum([period(rank) for rank in range(world.size)], 0, np.int8)


def test_all_reduce(world, device_kind, x):
    assert_repeats(device_kind, world.all_reduce(x, out=poisoned(device_kind, N)), total(world))


def test_reduce(world, device_kind, x):
    world.reduce(x, out=x)
    assert_repeats(device_kind, x, period(world.rank) if world.rank else total(world))


def test_reduce_scatter_then_all_gather(world, device_kind, x):
    world.all_gather(world.reduce_scatter(x, axis=None), axis=None, out=x)
    assert_repeats(device_kind, x, total(world))


def test_one_piece_that_large(world, device_kind, x):
    sizes = [0] * (world.size - 1) + [N]
    out = poisoned(device_kind, sizes[world.rank])
    assert_repeats(device_kind, world.reduce_scatter(x, sizes=sizes, out=out), total(world), length=len(out))
    assert_repeats(device_kind, world.scatter(x, sizes=sizes, out=out), period(0), length=len(out))
    world.gather(out, out=x)
    world.all_gather(x[: 0 if world.rank else N], out=x)
    assert_repeats(device_kind, x, period(0))


def test_broadcast(world, device_kind, x):
    assert_repeats(device_kind, world.broadcast(x, world.size - 1, out=x), period(world.size - 1))


def test_all_to_all(world, device_kind, x):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    sizes = [N * (to == after) for to in range(world.size)]
    assert_repeats(device_kind, world.all_to_all(x, sizes=sizes, out=poisoned(device_kind, N)), period(before))


def test_sendrecv(world, device_kind, x):
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    assert_repeats(device_kind, world.sendrecv(x, after, before, out=poisoned(device_kind, N)), period(before))
