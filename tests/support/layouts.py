"""Ways to lay an array out in a buffer of bytes. Only NumPy computes here, so any device can hold the result."""

import math
from dataclasses import dataclass

import numpy as np

from support.data import BFLOAT16

POISON = 0xA5
MARGIN = 64
LAYOUTS = ("dense", "offset", "strided", "padded", "transposed", "reversed", "unaligned", "swapped", "readonly")


@dataclass
class Placement:
    shape: tuple
    dtype: np.dtype
    offset: int
    strides: tuple
    buffer_size: int

    def view(self, buffer):
        return np.ndarray(self.shape, self.dtype, buffer, self.offset, self.strides)

    def poison(self):
        return np.full(self.buffer_size, POISON, np.uint8)


def place(shape, dtype, layout, broadcast_axes=()):
    """Where the elements go, with a margin on each side that shows a write out of bounds."""
    item, axes = dtype.itemsize, range(len(shape))
    strides, step = [0] * len(shape), item * (2 if layout == "strided" else 1)
    for axis in axes if layout == "transposed" else reversed(axes):
        if axis not in broadcast_axes:
            strides[axis] = step
            step *= max(shape[axis], 1) + (3 if layout == "padded" and axis >= len(shape) - 2 else 0)
    offset = MARGIN + {"offset": item, "unaligned": 1}.get(layout, 0)
    if layout == "reversed" and math.prod(shape):
        offset += step - item
        strides = [-stride for stride in strides]
    if layout == "swapped" and item > 1 and dtype != BFLOAT16:
        dtype = dtype.newbyteorder()
    return Placement(tuple(shape), dtype, offset, tuple(strides), step + 3 * MARGIN)
