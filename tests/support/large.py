"""Arrays past 2^31 elements, made and compared on their own device, a block at a time."""

import importlib

import numpy as np

from support.data import random_bits

N = 2**31 + 1
PERIOD = 1_000_003  # A prime, so that an index that wraps at a power of two finds other values.
BLOCK = 2**27


def library(kind):
    return importlib.import_module(kind.name)


def period(seed):
    return random_bits((PERIOD,), "int8", seed)


def repeating(kind, one_period, length=N):
    xp = library(kind)
    whole = xp.empty((length // PERIOD + 1, PERIOD), np.int8)
    whole[...] = xp.asarray(one_period)
    return whole.reshape(-1)[:length]


def poisoned(kind, *shape):
    return library(kind).full(shape, 0x55, np.int8)


def assert_equal(found, expected):
    assert found.shape == expected.shape
    for start in range(0, len(found), BLOCK):
        same = bool((found[start : start + BLOCK] == expected[start : start + BLOCK]).all())
        assert same, f"wrong in the block from {start}"


def assert_repeats(kind, found, one_period, length=N):
    """`found` is the first `length` elements of the endless repetition of `one_period`."""
    assert found.shape == (length,)
    block = repeating(kind, one_period, 128 * PERIOD)
    for offset in range(0, length, len(block)):
        part = found[offset : offset + len(block)]
        assert_equal(part, block[: len(part)])
