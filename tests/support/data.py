"""Seeded NumPy inputs, and trees of them."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
COMPLEX = [np.dtype("complex64"), np.dtype("complex128")]
FLOAT8 = [np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)]
REDUCIBLE = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEX]
DTYPES = [*REDUCIBLE, *FLOAT8]
ONE_PER_ITEM_SIZE = [np.dtype(name) for name in ("uint8", "float16", "float32", "int64", "complex128")]
DTYPES_OF_OP = {
    "sum": REDUCIBLE,
    "mean": FLOATS + COMPLEX,
    "prod": REDUCIBLE,
    "min": [dtype for dtype in REDUCIBLE if dtype not in COMPLEX],
    "max": [dtype for dtype in REDUCIBLE if dtype not in COMPLEX],
}
OPS = list(DTYPES_OF_OP)


@dataclass
class Batch:
    """The model's `Ragged`."""

    values: np.ndarray
    lengths: list[int]

    @classmethod
    def of(cls, sequences, like):
        return cls(np.concatenate([like.values[:0], *sequences]), [len(rows) for rows in sequences])

    @property
    def sequences(self):
        ends = np.cumsum(self.lengths, dtype=int)
        return [self.values[end - length : end] for end, length in zip(ends, self.lengths, strict=True)]


def values(shape, dtype="float32", seed=0):
    """An array that depends on position and on `seed` (an int or a tuple; put the rank in it).

    Floats vary in magnitude, so that folding them in another order gives other bits. They are all finite.
    """
    dtype, count = np.dtype(dtype), math.prod(shape)
    rng = np.random.default_rng(seed)
    if dtype in FLOATS:
        flat = (rng.standard_normal(count) * rng.choice([0.01, 1.0, 30.0], count)).astype(dtype)
    elif dtype in COMPLEX:
        flat = values((2 * count,), np.finfo(dtype).dtype, seed).view(dtype)
    elif dtype == np.dtype(bool):
        flat = rng.random(count) < 0.5
    else:
        flat = random_bits((count,), dtype, seed)
    return flat.reshape(shape)


def random_bits(shape, dtype, seed=0):
    """Any bit patterns, NaN payloads and subnormals included. Much quicker to make than `values`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    words = np.random.default_rng(seed).bit_generator.random_raw(size // 8 + 1)
    return words.view(np.uint8)[:size].view(dtype).reshape(shape)


def per_dtype(shape, dtypes, seed=0):
    """A dict with a tensor of `shape` for each dtype."""
    return {dtype.name: values(shape, dtype, (*np.atleast_1d(seed), i)) for i, dtype in enumerate(dtypes)}


def batch(lengths, row=(3,), dtype="float32", seed=0):
    return Batch(values((sum(lengths), *row), dtype, seed), list(lengths))


def tree_map(function, *trees):
    """Applies `function` to the matching leaves of `trees`. The first tree that is not None gives the structure."""
    first = next((tree for tree in trees if tree is not None), None)
    if first is None:
        return None

    def child(key):
        return tree_map(function, *(None if tree is None else tree[key] for tree in trees))

    if isinstance(first, dict):
        return {key: child(key) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(child(i) for i in range(len(first)))
    return function(*trees)


def leaves(tree):
    found = []
    tree_map(found.append, tree)
    return found
