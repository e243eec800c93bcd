"""Hypothesis strategies for shapes and axes."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

LENGTHS = st.sampled_from([2, 3, 1, 4, 5, 0, 9, 17])
SEEDS = st.integers(0, 2**16)


def shapes(min_dims=0, max_dims=4):
    return st.lists(LENGTHS, min_size=min_dims, max_size=max_dims).map(tuple)


def axes(ndim):
    return st.integers(-ndim, ndim - 1)


def partitions(total, parts):
    """`parts` lengths, zeros allowed, that add up to `total`."""
    points = st.lists(st.integers(0, total), min_size=parts - 1, max_size=parts - 1).map(sorted)
    return points.map(lambda cuts: [end - start for start, end in zip([0, *cuts], [*cuts, total], strict=True)])


def resized(shape, axis, length):
    changed = list(shape)
    changed[axis] = length
    return tuple(changed)


def drawn_by_rank_0(world, strategy):
    """What Hypothesis draws can depend on the modules that a process has loaded, so only one rank asks it."""
    found = []

    @settings(max_examples=100, phases=[Phase.generate])
    @given(strategy)
    def collect(example):
        found.append(example)

    if world.rank == 0:
        collect()
    return world.broadcast_object(found)
