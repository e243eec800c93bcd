"""Benchmark data that depends on position and rank, and whose sums are exact in every dtype and order."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Self

import ml_dtypes  # noqa: F401 - lets NumPy find bfloat16 and float8 by name
import numpy as np
from numpy.typing import DTypeLike, NDArray

from distcomm.bench.case import Array, Shape

PERIOD = 65521  # a prime, so that no chunk size or stride is a multiple of it
LARGEST_SUM = 126  # fits int8, and bfloat16's eight bits


@lru_cache(maxsize=64)
def _draws(rank: int, ranks: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    draws = np.random.default_rng(rank).integers(0, max(1, LARGEST_SUM // ranks), PERIOD, endpoint=True)
    if dtype == np.bool_:
        return np.asarray(draws % (ranks + 1) == 1)
    if np.issubdtype(dtype, np.complexfloating):
        return (draws + 1j * draws[::-1]).astype(dtype)
    return draws.astype(np.float32).astype(dtype)


class Pattern:
    """An endless periodic sequence. Arrays are filled from it and compared with it without a second copy."""

    def __init__(self, period: NDArray[Any]) -> None:
        self._twice = np.tile(period, 2)

    @classmethod
    def of_rank(cls, rank: int, ranks: int, dtype: DTypeLike) -> Self:
        return cls(_draws(rank, ranks, np.dtype(dtype)))

    @classmethod
    def of_sum(cls, ranks: int, dtype: DTypeLike) -> Self:
        return cls(np.add.reduce([_draws(rank, ranks, np.dtype(dtype)) for rank in range(ranks)], dtype=dtype))

    def new(self, shape: Shape, start: int = 0) -> NDArray[Any]:
        array = np.empty(shape, self._twice.dtype)
        self.fill(array, start)
        return array

    def fill(self, dense: NDArray[Any], start: int) -> None:
        for piece, values in self._pieces(dense, start):
            piece[:] = values

    def matches(self, dense: NDArray[Any], start: int) -> bool:
        return all(piece.tobytes() == values.tobytes() for piece, values in self._pieces(dense, start))

    def _pieces(self, dense: NDArray[Any], start: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        flat, values = dense.reshape(-1), self._twice[start % PERIOD :]
        for at in range(0, flat.size, PERIOD):
            piece = flat[at : at + PERIOD]
            yield piece, values[: piece.size]


def as_bytes(dense: Array) -> Array:
    return dense.reshape(-1).view(np.uint8)


def poison(dense: Array) -> None:
    """Set every bit, which is no value of any pattern: NaN, -1 or the largest unsigned integer."""
    as_bytes(dense).fill(0xFF)
