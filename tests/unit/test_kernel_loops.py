"""Sizes that reach the engines' blocked, vectorised and streaming loops, and the tails of each."""

import itertools

import numpy as np
import pytest
from support import model
from support.data import FLOATS, ONE_PER_ITEM_SIZE, REDUCIBLE, batch, random_bits, values
from support.kernels import check_kernel
from support.kinds import MIXED, assert_same
from support.memory import MIB, measures_memory, peak_growth

import distcomm as dc

item_sizes = pytest.mark.parametrize("dtype", ONE_PER_ITEM_SIZE, ids=str)
DENSE = ("dense", "offset")


@item_sizes
@pytest.mark.parametrize("count", [2, 3, 4, 5, 6, 7, 8, 13, 17, 64, 66])
def test_last_axis_stack_and_unstack(device_kind, dtype, count):
    for shape, layouts in (((256,), DENSE), ((37, 131), (*DENSE, "padded"))):
        x = [random_bits(shape, dtype, seed) for seed in range(count)]
        check_kernel(device_kind, "stack", x, -1, layouts=layouts)
        check_kernel(device_kind, "unstack", np.stack(x, -1), -1, layouts=layouts)


@item_sizes
@pytest.mark.parametrize("count", [2, 8, 9, 16, 17])
def test_strided_strands_around_the_length_of_a_turn(host, dtype, count):
    for shape in ((15,), (16,), (49,), (3, 15), (3, 16), (2, 3, 37)):
        x = [random_bits(shape, dtype, seed) for seed in range(count)]
        whole = np.stack(x, -1)
        for source, target in (("strided", "dense"), ("padded", "dense"), ("dense", "strided"), ("reversed", "padded")):
            assert_same(dc.stack(host.make(x, source), -1, out=host.poisoned(whole, target)), whole)
            assert_same(dc.unstack(host.make(whole, source), -1, out=host.poisoned(x, target)), x)


@item_sizes
@pytest.mark.parametrize("count", [2, 5, 8, 9, 66])
def test_last_axis_stack_of_scattered_tensors(host, dtype, count):
    """They are packed in blocks, unless one step of the first axis is too long for that."""
    for shape in ((3,), (1031,), (131, 5, 7), (2, 70_001 // count)):
        x = [random_bits(shape, dtype, seed) for seed in range(count)]
        expected = np.stack(x, -1)
        for source, target in (("strided", "dense"), ("transposed", "offset"), ("padded", "padded"), (MIXED, "dense")):
            assert_same(dc.stack(host.make(x, source), -1, out=host.poisoned(expected, target)), expected)


@item_sizes
def test_transposed_stacks_of_small_matrices(host, dtype):
    for first, last in itertools.product((2, 5, 18, 64), (2, 8, 9, 17, 70)):
        for middle in ((3,), (201,), (4, 37)):
            x = random_bits((first, *middle, last), dtype)
            for target in ("dense", "padded"):
                assert_same(dc.concat([np.asfortranarray(x)], out=host.poisoned(x, target)), x)


@item_sizes
def test_short_lines_of_scattered_words(host, dtype):
    for width in range(2, 18):
        x = random_bits((9, 2 * width + 1), dtype)[:, 1::2]
        assert_same(dc.concat([x], out=host.poisoned(x, "padded")), x)
        assert_same(dc.repeat(x, 4, 0), x.repeat(4, 0))


@item_sizes
def test_transposes(device_kind, dtype):
    for shape in ((128, 256), (131, 77), (3, 1001), (1001, 3), (5, 67, 35), (3, 301, 5), (301, 3, 2)):
        x = random_bits(shape, dtype)
        for source, target in (("transposed", "dense"), ("dense", "transposed"), ("reversed", "transposed")):
            out = device_kind.poisoned(x, target)
            assert_same(dc.concat([device_kind.make(x, source)], out=out), x)


@item_sizes
def test_transposes_around_the_sizes_of_a_block(host, dtype):
    for rows, columns in itertools.product((2, 3, 4, 7, 8, 9, 15, 16, 17, 35), (2, 4, 7, 8, 31, 32, 33, 128, 129, 161)):
        x = random_bits((rows, columns), dtype)
        assert_same(dc.concat([host.make(x, "transposed")], out=host.poisoned(x, "padded")), x)


@item_sizes
def test_a_transpose_too_large_for_the_cache(host, dtype):
    x = random_bits((1031, 13 * MIB // 1031 // dtype.itemsize), dtype)
    assert_same(dc.concat([np.asfortranarray(x)], out=host.poisoned(x, "offset")), x)


@item_sizes
def test_scattered_tensors_that_are_repeated_or_interleaved(device_kind, dtype):
    """Interleaved tensors are taken in blocks of rows, and 65 leave a last block of one."""
    layouts = ("strided", "transposed", "reversed")
    for shape, repeats in (((65, 131), (7, 1)), ((3, 5, 35), (2, 1, 5)), ((301, 3, 3), (5, 1, 1)), ((301, 3), (1, 2))):
        x = random_bits(shape, dtype)
        check_kernel(device_kind, "tile", x, repeats, layouts=layouts)
        check_kernel(device_kind, "repeat", x, 5, 0, layouts=layouts)
        check_kernel(device_kind, "concat", [x] * 5, -1, layouts=layouts)
    rows = np.broadcast_to(random_bits((1, 300), dtype), (65, 300))
    check_kernel(device_kind, "concat", [rows] * 3, 1, layouts=layouts)


@pytest.mark.parametrize("width", [17, 351, 1023, 1024])
def test_repeats_of_padded_rows(width):
    """Rows under 1 KiB are gathered into the first copy, from which the others are made."""
    x = random_bits((3, 500, width + 5), "uint8")[..., :width]
    assert_same(dc.tile(x, (1, 3, 1)), np.tile(x, (1, 3, 1)))
    assert_same(dc.repeat(x, 4, 0), np.repeat(x, 4, 0))
    out = np.zeros((9, 500, width + 1), "uint8")
    dc.tile(x, (3, 1, 1), out=out[..., :width])
    assert_same(out, np.pad(np.tile(x, (3, 1, 1)), ((0, 0), (0, 0), (0, 1))))


@item_sizes
@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 16, 33])
def test_short_rows(device_kind, dtype, width):
    x, wider = random_bits((1531, width), dtype), random_bits((1531, width + 1), dtype, 1)
    for count in (2, 4, 5):
        check_kernel(device_kind, "tile", x, (1, count), layouts=DENSE)
        check_kernel(device_kind, "repeat", x, count, 0, layouts=DENSE)
        check_kernel(device_kind, "repeat", x, count, 1, layouts=DENSE)
    check_kernel(device_kind, "concat", [x, wider, x], 1, layouts=DENSE)
    check_kernel(device_kind, "split", np.hstack([x, wider]), [width, -1], 1, layouts=DENSE)
    check_kernel(device_kind, "stack", [x, x[::-1], x], 1, layouts=DENSE)


@pytest.mark.parametrize("widths", [(64, 65, 127, 128, 129, 2047), (64, 63, 200), (64, 2048, 70, 90), (24,) * 40])
def test_columns_around_a_cache_line_wide(device_kind, widths):
    columns = [random_bits((131, width), "uint8", seed) for seed, width in enumerate(widths)]
    check_kernel(device_kind, "concat", columns, 1)


@pytest.mark.parametrize(
    "widths", [(2048, 2049, 4100), (2048, 3000, 1), (3000, 2047, 2048, 2050), (2048, 2048, 64, 2048)]
)
@pytest.mark.parametrize("rows", [2, 131, 3001], ids=["few", "cached", "streamed"])
def test_columns_of_half_a_page_or_more(host, widths, rows):
    columns = [random_bits((rows, width), "uint8", seed) for seed, width in enumerate(widths)]
    check_kernel(host, "concat", columns, 1, layouts=(*DENSE, "padded"))


def test_every_run_length_at_every_alignment(device_kind):
    x = [random_bits((length,), "uint8", length) for length in (*range(300), 4095, 4097, 16383, 16385, 70001)]
    check_kernel(device_kind, "concat_by_numel", x, layouts=DENSE)
    check_kernel(device_kind, "split_by_numel", np.concatenate(x), [t.shape for t in x], layouts=DENSE)


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("int8"), np.dtype("complex64")], ids=str)
def test_long_tile_grad(device_kind, dtype):
    for shape, repeats in (
        ((20011,), (3,)),
        ((1531, 3), (1, 4)),
        ((33, 65), (4, 5)),
        ((9, 301), (2, 3)),
        ((2,), (1000,)),
        ((1,), (1777,)),
        ((1531, 1), (1, 37)),
        ((1, 5, 1, 1), (2, 1, 7, 5)),
        ((700, 3), (2, 13)),
        ((2, 3), (1259, 1)),
        ((2, 1, 21), (2, 1, 1025)),
        ((1, 200), (41, 1)),
        ((3,), (20011,)),
        ((1, 9), (1543, 1)),
        ((4999, 9), (3, 7)),
    ):
        grad = values(tuple(np.multiply(shape, repeats)), dtype)
        check_kernel(device_kind, "tile_grad", grad, shape, repeats)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", "float32", "complex128"])
def test_tile_grad_of_so_many_copies_that_they_are_cut_into_parts(device_kind, dtype):
    for shape, repeats in (
        ((1,), (70001,)),
        ((2, 1), (3, 20011)),
        ((2, 1), (5, 4001)),
        ((3, 1), (601, 29)),
        ((3, 2), (601, 13)),
        ((2, 9), (37, 41)),
        ((2, 1), (1201, 8)),
        ((3, 2), (1201, 5)),
        ((1, 3, 1, 1), (4, 1, 101, 103)),
        ((1, 5003), (513, 1)),
    ):
        grad = values(tuple(np.multiply(shape, repeats)), dtype)
        check_kernel(device_kind, "tile_grad", grad, shape, repeats, layouts=("dense", "padded", "offset"))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_tile_grad_adds_in_the_same_order_in_every_layout(device_kind, dtype):
    for shape, repeats in (
        ((1, 5, 1, 1), (2, 1, 7, 5)),
        ((2, 1, 3), (2, 5, 4)),
        ((1, 1), (23, 25)),
        ((1, 1), (131, 129)),
        ((2, 2, 1), (5, 7, 3)),
    ):
        grad = values(tuple(np.multiply(shape, repeats)), dtype)
        check_kernel(device_kind, "tile_grad", grad, shape, repeats, layouts=device_kind.layouts)


@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_tile_grad_of_each_count(device_kind, dtype):
    """A GPU compiles each dtype's loop apart, and unrolls it: every remainder takes other instructions."""
    for count in (*range(2, 14), *range(24, 33)):
        for shape, repeats in (((2, 9), (1, count)), ((2, 1), (1, count)), ((2, 3), (2, count))):
            grad = values(tuple(np.multiply(shape, repeats)), dtype)
            check_kernel(device_kind, "tile_grad", grad, shape, repeats, layouts=("dense",))


@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_tile_grad_of_a_few_dense_rows(host, dtype):
    for row_bytes in (16, 32, 48, 528, 16400):
        shape = (2, 3, row_bytes // dtype.itemsize)
        for repeats in ((2, 1, 1), (1, 1, 2), (1, 3, 1), (2, 1, 2), (1, 1, 5)):
            grad = values(tuple(np.multiply(shape, repeats)), dtype)
            check_kernel(host, "tile_grad", grad, shape, repeats, layouts=(*DENSE, "padded"))


@pytest.mark.parametrize("repeats", [(2, 1), (1, 2)], ids=["long rows", "short rows"])
def test_two_gradients_too_large_for_the_cache(host, repeats):
    grad = values(tuple(np.multiply((9001, 301), repeats)), "float32")
    check_kernel(host, "tile_grad", grad, (9001, 301), repeats, layouts=("offset",))


@pytest.mark.parametrize("size", [16384, 18500, 70001, 15_000_001], ids=["unbatched", "short", "cached", "streamed"])
def test_a_target_that_lies_just_past_its_source_in_the_page(size):
    x, memory = random_bits((size,), "uint8"), np.empty(2 * size + 8192, np.uint8)
    for past in (1, 16, 80, 512, 513):
        start = 1 + (x.ctypes.data + past - memory.ctypes.data - 1) % 4096
        for copies in (1, 2):
            memory[:] = 0
            dc.tile(x, copies, out=memory[start : start + copies * size])
            before, written, after = np.split(memory, [start, start + copies * size])
            assert (written.reshape(copies, size) == x).all() and not before.any() and not after.any()


@item_sizes
def test_fills_of_every_length(device_kind, dtype):
    x = random_bits((5, 1), dtype)
    for count in (*range(2, 34), *range(63, 68), 95, 96, 97, 127, 128, 129, 255, 256, 257, 1001):
        check_kernel(device_kind, "tile", x, (1, count), layouts=DENSE)


@item_sizes
@pytest.mark.parametrize("count", [3, 16, 17, 50, 250])
def test_repeats_beside_a_short_last_axis(host, dtype, count):
    for last, axis in itertools.product((2, 3, 5), (1, 2)):
        check_kernel(host, "repeat", random_bits((131, 4, last), dtype), count, axis, layouts=("strided", "transposed"))


@item_sizes
def test_short_fills_that_outgrow_the_cache(host, dtype):
    for nbytes in (112, 128, 144, 240):
        check_kernel(host, "tile", random_bits((10_001, 1), dtype), (1, nbytes // dtype.itemsize), layouts=DENSE)


@pytest.mark.parametrize(
    ("longest", "width", "dtype"),
    [(3, 5, "float16"), (7, 5, "float16"), (40, 5, "uint8"), (30, 132, "float32"), (30, 129, "float32")],
    ids=["under a vector", "short", "short and long", "too large for the cache", "the same, unaligned"],
)
def test_many_sequences(device_kind, longest, width, dtype):
    lengths = np.random.default_rng(0).integers(0, longest, (3, 1000), endpoint=True).tolist()
    batches = [batch(row, (width,), dtype, seed) for seed, row in enumerate(lengths)]
    check_kernel(device_kind, "sequence_concat", batches, layouts=(*DENSE, MIXED))
    joined = device_kind.make(model.sequence_concat(batches))
    assert_same(dc.sequence_split(joined, device_kind.make(batches)), batches)


OVER_32_MB = {
    "concat_by_numel": ([(4_200_001,), (3,), (4_300_003,)], ()),
    "concat": ([(2051, 2049), (2051, 2111)], (1,)),
    "stack": ([(1701, 1703)] * 3, (-1,)),
    "unstack": ((367, 367, 64), (-1,)),
    "split": ((2900, 2901), (3, 1)),
    "tile": ((720_001, 3), ((1, 4),)),
    "repeat": ((1025, 1027), (8, 0)),
}


def large_input(shapes):
    if isinstance(shapes, list):
        return [random_bits(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    return random_bits(shapes, "float32")


@pytest.mark.parametrize("name", OVER_32_MB)
def test_results_too_large_for_the_cache(device_kind, name):
    shapes, args = OVER_32_MB[name]
    check_kernel(device_kind, name, large_input(shapes), *args, layouts=("offset",))


@pytest.mark.parametrize(("count", "dtype"), [(3, "float16"), (6, "uint8"), (7, "float64")])
def test_few_strands_too_long_for_the_cache(host, count, dtype):
    woven = random_bits((14 * MIB // count // np.dtype(dtype).itemsize + 1, count), dtype)
    check_kernel(host, "unstack", woven, -1, layouts=("offset",))
    check_kernel(host, "stack", list(np.ascontiguousarray(woven.T)), -1, layouts=("offset",))


@pytest.mark.parametrize("width", [255, 256, 257, 320, 1001, 4096, 4112, 8192, 8208, 20_001, 24_576, 40_001])
def test_repeated_rows_of_several_cache_lines(host, width):
    check_kernel(host, "repeat", random_bits((9, width), "uint8"), 3, 0, layouts=(*DENSE, "padded"))


@pytest.mark.parametrize("width", [8192, 8208, 16384])
def test_long_repeated_rows_at_every_distance_from_their_source(width):
    x, memory = random_bits((3, width), "uint8"), np.empty(12 * width + 34, np.uint8)
    for start in range(1, 33):
        memory[:] = 0
        before, out, after = np.split(memory, [start, start + 12 * width])
        dc.repeat(x, 4, 0, out=out.reshape(12, width))
        assert (out == x.repeat(4, 0).ravel()).all() and not before.any() and not after.any()


def test_a_gradient_too_large_for_the_cache(host):
    check_kernel(host, "tile_grad", values((2 * 1031, 4 * 1027), "float32"), (1031, 1027), (2, 4), layouts=("offset",))


@pytest.mark.parametrize("width", [32, 36, 37, 128])
def test_short_rows_too_many_for_the_cache(host, width):
    check_kernel(host, "repeat", random_bits((1_500_000 // width, width), "float32"), 4, 0, layouts=DENSE)


@measures_memory
@pytest.mark.parametrize("name", OVER_32_MB)
def test_no_temporary_array(host, name):
    shapes, args = OVER_32_MB[name]
    x = large_input(shapes)
    out, x = host.poisoned(getattr(model, name)(x, *args), "padded"), host.make(x, "transposed")
    assert peak_growth(lambda: getattr(dc, name)(x, *args, out=out)) < 8 * MIB


def test_a_hundred_thousand_tensors():
    flat = values((200_000,))
    pieces = dc.split_by_numel(flat, [(2,)] * 100_000)
    assert_same(np.array(pieces).ravel(), flat)
    assert_same(dc.concat_by_numel(pieces), flat)
