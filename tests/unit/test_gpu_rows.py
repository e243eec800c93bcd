"""The arithmetic of the GPU's tables, which needs no GPU."""

import struct

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distcomm.gpu.rows import _halves
from distcomm.gpu.runs import Run
from distcomm.gpu.walks import _turn

LIMIT = 1 << 31
extents = st.integers(2, LIMIT - 1) | st.integers(2, 40) | st.builds(lambda n: (1 << n) + 1, st.integers(0, 30))
strides = st.integers(-LIMIT, LIMIT)


@given(extents, st.integers(0, LIMIT - 1), strides, strides)
def test_a_turn_divides_and_steps_as_the_two_axes_do(extent, drawn, inner, outer):
    reciprocal, shift, step, _ = struct.unpack("4I", struct.pack("2q", *_turn((extent, inner, 0), (2, outer, 0))))
    for position in (drawn, LIMIT - 1, LIMIT // extent * extent - 1, extent - 1, extent):
        index = position * reciprocal >> 32 + shift
        assert index == position // extent
        assert (position * inner + index * step - position % extent * inner - index * outer) % (1 << 32) == 0


def copies(run):
    indexes = np.indices([dim[0] for dim in run.dims]).reshape(len(run.dims), -1) if run.dims else np.zeros((0, 1))
    sides = [run.offset(side) + np.array([dim[side] for dim in run.dims]) @ indexes for side in (1, 2)]
    return [(run.src, run.dst, *pair) for pair in zip(*sides, strict=True)]


@given(st.lists(st.tuples(st.integers(2, 5), st.integers(-99, 99), st.integers(-99, 99)), min_size=1, max_size=3))
def test_the_halves_of_a_run_make_its_copies(dims):
    run = Run(3, 4, 1000, 2000, 1, 1, tuple(dims))
    first, second = map(copies, _halves(run))
    assert first and second and sorted(first + second) == sorted(copies(run))
