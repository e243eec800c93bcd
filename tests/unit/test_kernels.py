"""Each local kernel on chosen cases: every dtype, every layout, and the edges."""

import numpy as np
import pytest
from support.data import BFLOAT16, REDUCIBLE, per_dtype, random_bits, values
from support.kernels import check_kernel
from support.kinds import MIXED, assert_same

import distcomm as dc

# name: (the input's shape, or a list of shapes; the other arguments)
CASES = {
    "concat_by_numel": ([(2, 3), (), (0, 4), (5,), (2, 1, 3)], ()),
    "split_by_numel": ((4, 5), ([(2, 3), (), (0, 4), (13,)],)),
    "concat": ([(2, 3, 4), (2, 0, 4), (2, 5, 4)], (1,)),
    "stack": ([(3, 5)] * 3, (-1,)),
    "unstack": ((4, 3, 5), (1,)),
    "split": ((3, 10), ([2, 0, -1, 3], -1)),
    "tile": ((2, 3), ((2, 1, 3),)),
    "repeat": ((2, 3, 4), (3, 1)),
    "tile_grad": ((2, 2, 9), ((2, 3), (2, 1, 3))),
}


def inputs(shapes, dtype, make=values):
    if isinstance(shapes, list):
        return [make(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    return make(shapes, dtype)


@pytest.mark.parametrize("name", CASES)
def test_every_dtype_and_layout(kind, name):
    shapes, args = CASES[name]
    for dtype in REDUCIBLE if name == "tile_grad" else kind.dtypes:
        check_kernel(kind, name, inputs(shapes, dtype), *args, layouts=(*kind.layouts, MIXED))


@pytest.mark.parametrize("name", [name for name in CASES if name != "tile_grad"])
def test_moves_keep_every_bit(device_kind, name):
    shapes, args = CASES[name]
    for dtype in device_kind.dtypes[1:]:
        check_kernel(device_kind, name, inputs(shapes, dtype, random_bits), *args)


@pytest.mark.parametrize("name", CASES)
def test_broadcast_inputs(kind, name):
    shapes, args = CASES[name]
    for kept in (slice(0), slice(-1, None), slice(1)):  # No axis, the last axis, or the first.

        def expanded(shape, dtype, seed=0, kept=kept):
            small = [1] * len(shape)
            small[kept] = shape[kept]
            return np.broadcast_to(values(tuple(small), dtype, seed), shape)

        check_kernel(kind, name, inputs(shapes, "float32", expanded), *args)


EDGES = [
    ("concat_by_numel", [(0,), (3, 0)], ()),
    ("concat_by_numel", [()], ()),
    ("split_by_numel", (), ([(1, 1)],)),
    ("split_by_numel", (0,), ([(0, 2), (3, 0)],)),
    ("concat", [(3, 2)], ()),
    ("concat", [(1, 0, 2), (2, 0, 2)], ()),
    ("concat", [(2, 3), (), (4,)], (None,)),
    ("stack", [(), ()], ()),
    ("stack", [(0, 3)] * 2, (2,)),
    ("unstack", (3,), ()),
    ("unstack", (0, 3), ()),
    ("unstack", (0, 3), (1,)),
    ("split", (6, 2), (3,)),
    ("split", (6, 2), (1,)),
    ("split", (0, 2), (2,)),
    ("split", (4,), ([4, -1],)),
    ("split", (4,), ([-1],)),
    ("split", (4, 3), ([5, -1], None)),
    ("tile", (), ((2, 3),)),
    ("tile", (), ((),)),
    ("tile", (2, 3), (2,)),
    ("tile", (2, 3, 4), ([2, 3],)),
    ("tile", (2, 3), ((1, 1),)),
    ("tile", (2, 3), ((0, 2),)),
    ("repeat", (2, 3), (0, 1)),
    ("repeat", (2, 3), (1, -2)),
    ("repeat", (2, 3), (2, None)),
    ("tile_grad", (2, 3), ((), (2, 3))),
    ("tile_grad", (2, 3), ((2, 3), (1,))),
    ("tile_grad", (0, 6), ((2, 3), (0, 2))),
    ("tile_grad", (0, 6), ((0, 3), (4, 2))),
]


@pytest.mark.parametrize(("name", "shapes", "args"), EDGES, ids=str)
def test_edges(kind, name, shapes, args):
    check_kernel(kind, name, inputs(shapes, "float32"), *args)


@pytest.mark.parametrize(("name", "args"), [("tile", ((2, 2),)), ("repeat", (2, 1)), ("split", (2,)), ("unstack", ())])
def test_trees(kind, name, args):
    tree = {"all": per_dtype((4, 3), kind.dtypes), 7: [None, (values((2, 5)), {})]}
    check_kernel(kind, name, tree, *args)
    check_kernel(kind, name, {"empty": []}, *args)


def test_concat_by_numel_fills_an_out_of_any_shape(kind):
    x = [values((2, 5), seed=1), values((14,), seed=2)]
    expected = np.concatenate(x, None).reshape(2, 3, 4)
    for layout in set(kind.layouts) - {"readonly"}:
        out = kind.poisoned(expected, layout)
        assert dc.concat_by_numel(kind.make(x, MIXED), out=out) is out
        assert_same(out, expected)


def test_split_by_numel_takes_its_shapes_from_out(kind):
    x = values((4, 6))
    expected = [x.ravel()[:10].reshape(5, 2), x.ravel()[10:11].reshape(()), x.ravel()[11:]]
    for layout in kind.layouts:
        out = kind.poisoned(expected, MIXED)
        assert dc.split_by_numel(kind.make(x, layout), out=out) is out
        assert_same(out, expected)


def test_tile_grad_rounds_16_bit_floats_once(kind):
    for dtype, big in ((BFLOAT16, 256), (np.float16, 2048)):
        grad = kind.make(np.array([big, 1, 1], dtype))
        assert_same(dc.tile_grad(grad, (1,), (3,)), np.array([big + 2], dtype))


def test_tile_grad_keeps_subnormals_and_negative_zero(kind):
    tiny = np.finfo(np.float32).smallest_subnormal
    grad = kind.make(np.array([tiny, -0.0, 2 * tiny, -0.0], np.float32))
    assert_same(dc.tile_grad(grad, (2,), (2,)), np.array([3 * tiny, -0.0], np.float32))


def test_sequences_of_any_type_and_numpy_integers_as_arguments():
    x = values((4, 6))
    assert_same(dc.concat((x, x), np.int64(1)), np.concatenate([x, x], 1))
    assert_same(dc.split(x, (np.int32(1), 3)), [x[:1], x[1:]])
    assert_same(dc.split(x, np.int64(2)), [x[:2], x[2:]])
    assert_same(dc.tile(x, np.array([2, 1])), np.tile(x, (2, 1)))


def test_a_cached_plan_is_not_reused_for_another_call(device_kind):
    """These calls differ in one thing each: strides, alignment, dtype, shape or an argument."""
    for _ in range(2):
        for dtype in ("int32", "float32", "int16"):
            for shape in ((4, 4), (2, 8)):
                for axis in (0, 1):
                    x = inputs([shape] * 2, dtype)
                    check_kernel(device_kind, "concat", x, axis, layouts=device_kind.layouts)


def test_a_list_that_the_caller_changes_between_calls():
    x, repeats, sizes = values((4, 2)), [1, 2], [1, 3]
    for _ in range(2):
        assert_same(dc.tile(x, repeats), np.tile(x, repeats))
        assert_same(dc.split(x, sizes), np.split(x, sizes[:1]))
        repeats.reverse()
        sizes.reverse()


def test_repeat_by_numel_into_a_transposed_out():
    out = np.empty((3, 2), int).T
    assert dc.repeat(np.arange(3), 2, None, out=out).tolist() == [[0, 0, 1], [1, 2, 2]]
