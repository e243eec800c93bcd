"""Checks on arguments, with messages that give the value and the rule."""

import operator
import reprlib
from typing import Any

import numpy as np

from distcomm.dtypes import DType, find_dtype
from distcomm.tensors.view import View

OPS = ("sum", "mean", "prod", "min", "max")

_IMMUTABLE = {int, str, bool, type(None)}


def frozen(value: Any, depth: int = 0) -> Any:
    """An argument as it is now, safe from later changes to its lists and arrays."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, list | tuple | range) and depth < 8:  # no valid argument is nested deeper
        return tuple([item if type(item) in _IMMUTABLE else frozen(item, depth + 1) for item in value])
    return value


def integer(name: str, value: Any) -> int:
    try:
        if isinstance(value, bool) or getattr(value, "ndim", 0) != 0:
            raise TypeError
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}") from None


def positive(name: str, value: Any) -> int:
    if integer(name, value) < 1:
        raise ValueError(f"{name} is {value}, but must be positive")
    return integer(name, value)


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def integers(name: str, values: Any, least: int = 0) -> tuple[int, ...]:
    """A list of integers; a lone one is a list of one."""
    values = frozen(values)
    checked = tuple(integer(f"each of {name}", value) for value in (values if isinstance(values, tuple) else (values,)))
    if any(value < least for value in checked):
        raise ValueError(f"{name} is {reprlib.repr(checked)}, but must not be negative")
    return checked


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def rank_in(name: str, value: Any, size: int) -> int:
    rank = integer(name, value)
    if not 0 <= rank < size:
        raise ValueError(f"{name} is {rank}, but must be a rank of the group: 0 to {size - 1}")
    return rank


def axis_of(view: View, axis: int, name: str = "axis", added: int = 0) -> int:
    """`axis` counted from the front, in `view` with `added` new axes."""
    ndim = len(view.shape) + added
    if not -ndim <= axis < ndim:
        raise ValueError(f"{name} {axis} is out of range for {view.name}, which is {view}")
    return axis % ndim


def one_op(op: Any) -> str:
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op is {reprlib.repr(op)}, but must be one of {', '.join(map(repr, OPS))}")
    return str.__str__(op)


def float_dtype(dtype: Any) -> DType | None:
    found = None if dtype is None else find_dtype(dtype)
    if found and found.kind != "float":
        raise TypeError(f"dtype is {found}, but must be float16, bfloat16, float32 or float64")
    return found


def result_dtype(view: View, dtype: DType | None) -> DType:
    return dtype if dtype and view.dtype.kind == "float" else view.dtype


def dense_only(view: View) -> View:
    if view.offsets is not None:
        raise TypeError(f"{view.name} is a Ragged, which this call does not take; pass its values")
    return view


def check_reducible(view: View, op: str) -> None:
    kind = dense_only(view).dtype.kind
    if kind == "opaque":
        raise TypeError(f"{view.name} is {view.dtype}, which can be moved but not reduced")
    if (op == "mean" and kind in ("bool", "integer")) or (op in ("min", "max") and kind == "complex"):
        raise TypeError(f"{view.name} is {view.dtype}, for which op {op!r} is not defined")
