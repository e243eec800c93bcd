"""Strided axes, as gpu/kernels/places.cuh reads them."""

import struct
from collections.abc import Sequence
from itertools import pairwise
from math import gcd, prod

from distcomm.gpu.runs import DST, SRC, Dim

VECTOR = 16  # bytes


def flat_dims(dims: Sequence[Dim]) -> list[int]:
    return [len(dims), *(number for dim in dims for number in dim)]


def grain_of(dims: Sequence[Dim], *distances: int) -> int:
    """The widest word that none of these steps leaves unaligned."""
    return gcd(VECTOR, *distances, *(stride for dim in dims for stride in dim[1:]))


def is_walk(dims: Sequence[Dim]) -> bool:
    """Whether 32 bits are enough for it. The GPU then needs no division, which is slow there."""
    spans = (sum((dim[0] - 1) * abs(dim[side]) for dim in dims) for side in (SRC, DST))
    return max(prod(dim[0] for dim in dims), *spans) < 1 << 31


def walk(dims: Sequence[Dim]) -> list[int]:
    axes = [dim for dim in reversed(dims) if dim[0] > 1] or [(1, 0, 0)]
    return [*axes[0][1:], len(axes) - 1, *(word for inner, axis in pairwise(axes) for word in _turn(inner, axis))]


def _turn(inner: Dim, axis: Dim) -> tuple[int, ...]:
    bits = (inner[0] - 1).bit_length()
    steps = ((axis[side] - inner[0] * inner[side]) % (1 << 32) for side in (SRC, DST))
    return struct.unpack("2q", struct.pack("4I", -(-(1 << 31 + bits) // inner[0]), bits - 1, *steps))
