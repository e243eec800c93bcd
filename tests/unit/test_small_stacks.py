"""Every loop that needs working memory runs on a thread with a small stack. An overflow would crash the process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.data import values
from support.kinds import assert_same

import distcomm as dc


@pytest.fixture
def on_small_stack():
    before = threading.stack_size(128 << 10)
    with ThreadPoolExecutor(1) as thread:
        yield lambda *call: thread.submit(*call).result()
    threading.stack_size(before)


@pytest.mark.parametrize("dtype", ["uint8", "float32", ">f8", "complex128"])
def test_transposes(on_small_stack, dtype):
    for shape in ((300, 5), (300, 70), (40, 9, 11), (2000, 2000)):
        x = values(shape).astype(dtype) if dtype != "uint8" else values(shape, dtype)
        native = x.astype(x.dtype.newbyteorder("="))
        parts = on_small_stack(dc.unstack, x, -1)
        assert_same(on_small_stack(dc.stack, parts, -1), native)
        assert_same(on_small_stack(dc.tile, x.T, 1), native.T)


@pytest.mark.parametrize("dtype", ["int8", "float32", ">f4", "complex128"])
@pytest.mark.parametrize(
    ("shape", "repeats"), [((1, 3), (64, 37)), ((2, 1), (3, 4099)), ((70, 70), (5, 3)), ((1, 1), (700, 701))]
)
def test_sums(on_small_stack, dtype, shape, repeats):
    grad = np.tile(np.ones(shape, dtype), repeats)
    expected = np.full(shape, np.prod(repeats)).astype(grad.dtype.newbyteorder("="))
    for layout in (grad, np.asfortranarray(grad), np.repeat(grad, 2, 0)[::2]):
        assert_same(on_small_stack(dc.tile_grad, layout, shape, repeats), expected)
