"""The local kernels against NumPy, over drawn shapes, axes, dtypes and layouts."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import model
from support.data import REDUCIBLE, batch, values
from support.kernels import check_kernel
from support.kinds import MIXED
from support.strategies import LENGTHS, SEEDS, axes, partitions, resized, shapes

import distcomm as dc

REPEATS = st.lists(st.sampled_from([2, 1, 3, 0, 5]), max_size=4).map(tuple)


def tensors(data, dtypes, all_shapes):
    dtype, seed = data.draw(st.sampled_from(dtypes)), data.draw(SEEDS)
    return [values(shape, dtype, (seed, i)) for i, shape in enumerate(all_shapes)]


def layouts(data, kind):
    return data.draw(st.sampled_from(kind.layouts)), MIXED


@given(st.data(), st.lists(shapes(), min_size=1, max_size=6))
def test_by_numel(kind, data, all_shapes):
    x = tensors(data, kind.dtypes, all_shapes)
    check_kernel(kind, "concat_by_numel", x, layouts=layouts(data, kind))
    check_kernel(kind, "split_by_numel", model.concat_by_numel(x), all_shapes, layouts=layouts(data, kind))


@given(st.data(), shapes(1), st.lists(LENGTHS, min_size=1, max_size=5))
def test_concat(kind, data, shape, lengths):
    axis = data.draw(axes(len(shape)))
    x = tensors(data, kind.dtypes, [resized(shape, axis, length) for length in lengths])
    check_kernel(kind, "concat", x, axis, layouts=layouts(data, kind))


@given(st.data(), shapes(1), st.integers(1, 5))
def test_split(kind, data, shape, parts):
    axis = data.draw(axes(len(shape)))
    sizes = data.draw(partitions(shape[axis], parts))
    if data.draw(st.booleans()):
        sizes[data.draw(st.integers(0, parts - 1))] = -1
    (x,) = tensors(data, kind.dtypes, [shape])
    check_kernel(kind, "split", x, sizes, axis, layouts=layouts(data, kind))
    check_kernel(kind, "split", x, math.gcd(shape[axis], parts), axis, layouts=layouts(data, kind))


@given(st.data(), shapes(0, 3), st.integers(1, 9))
def test_stack_and_unstack(kind, data, shape, count):
    axis = data.draw(axes(len(shape) + 1))
    x = tensors(data, kind.dtypes, [shape] * count)
    check_kernel(kind, "stack", x, axis, layouts=layouts(data, kind))
    check_kernel(kind, "unstack", np.stack(x, axis), axis, layouts=layouts(data, kind))


@given(st.data(), shapes(0, 3), REPEATS)
def test_tile(kind, data, shape, repeats):
    check_kernel(kind, "tile", *tensors(data, kind.dtypes, [shape]), repeats, layouts=layouts(data, kind))


@given(st.data(), shapes(0, 3), REPEATS)
def test_tile_grad(kind, data, shape, repeats):
    (grad,) = tensors(data, REDUCIBLE, [np.tile(np.empty(shape, bool), repeats).shape])
    check_kernel(kind, "tile_grad", grad, shape, repeats, layouts=layouts(data, kind))


@given(st.data(), shapes(1), LENGTHS)
def test_repeat(kind, data, shape, count):
    axis = data.draw(st.none() | axes(len(shape)))
    check_kernel(kind, "repeat", *tensors(data, kind.dtypes, [shape]), count, axis, layouts=layouts(data, kind))


@given(st.data(), shapes(0, 2), LENGTHS, st.integers(1, 4))
def test_sequence_concat_and_split(kind, data, row, sequences, count):
    dtype, lengths = data.draw(st.sampled_from(kind.dtypes)), st.lists(LENGTHS, min_size=sequences, max_size=sequences)
    batches = [batch(data.draw(lengths), row, dtype, seed) for seed in range(count)]
    check_kernel(kind, "sequence_concat", batches, layouts=layouts(data, kind))
    like = kind.make(batches)
    kind.verify(lambda x, **out: dc.sequence_split(x, like, **out), model.sequence_concat(batches), batches)
