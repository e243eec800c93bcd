"""Checks on arguments, with messages that give the value and the rule."""

import operator
import reprlib
from typing import Any

import numpy as np

from distcomm.dtypes import DType, find_dtype

OPS = ("sum", "mean", "prod", "min", "max")

_IMMUTABLE = {int, str, bool, type(None)}
_MAX_DEPTH = 8  # No valid argument is nested deeper.


def frozen(value: Any, depth: int = 0) -> Any:
    """An argument as it is now, in plain values that cannot change. What has no such form is given back as it is."""
    if isinstance(value, list | tuple | range):
        if depth == _MAX_DEPTH:
            return value
        return tuple([item if type(item) in _IMMUTABLE else frozen(item, depth + 1) for item in value])
    if type(value) in _IMMUTABLE or isinstance(value, type | np.timedelta64 | np.datetime64):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # This gives an enum's value, not its name.
    if hasattr(value, "tolist"):
        is_boxed = isinstance(value, np.ndarray) and value.dtype == object and not value.ndim
        return value if is_boxed else frozen(value.tolist(), depth)
    return operator.index(value) if hasattr(value, "__index__") else value


def integer(name: str, value: Any) -> int:
    number = value if type(value) is int else frozen(value)
    if type(number) is not int:
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}")
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(f"{name} is {reprlib.repr(number)}, but must fit 64 bits")
    return number


def positive(name: str, value: Any) -> int:
    number = integer(name, value)
    if number < 1:
        raise ValueError(f"{name} is {number}, but must be positive")
    return number


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def integers(name: str, values: Any, least: int = 0) -> tuple[int, ...]:
    """Takes a frozen list of integers. A lone integer is a list of one."""
    listed = values if isinstance(values, tuple) else (values,)
    for value in listed:
        if not (type(value) is int and least <= value < 1 << 63) and integer(f"each of {name}", value) < least:
            raise ValueError(f"{name} is {reprlib.repr(listed)}, but must not be negative")
    return listed


def rank_sizes(sizes: Any, size: int) -> tuple[int, ...] | None:
    if sizes is None:
        return None
    lengths = integers("sizes", sizes)
    if len(lengths) != size:
        raise ValueError(f"sizes has {len(lengths)} lengths, but needs one for each of the {size} ranks")
    return lengths


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def rank_in(name: str, value: Any, size: int) -> int:
    rank = integer(name, value)
    if not 0 <= rank < size:
        raise ValueError(f"{name} is {rank}, but must be a rank of the group: 0 to {size - 1}")
    return rank


def one_op(op: Any) -> str:
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op is {reprlib.repr(op)}, but must be one of {', '.join(map(repr, OPS))}")
    return op


def float_dtype(dtype: Any) -> DType | None:
    found = None if dtype is None else find_dtype(dtype)
    if found and found.kind != "float":
        raise TypeError(f"dtype is {found}, but must be float16, bfloat16, float32 or float64")
    return found
