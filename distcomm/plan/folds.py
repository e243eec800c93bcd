"""The ops of reductions. A tensor follows its dtype's arithmetic, and a Python number follows Python's."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from distcomm.dtypes import DTYPES
from distcomm.plan.steps import Fold
from distcomm.tensors.view import Number

OP_CODES = {"sum": 0, "mean": 0, "prod": 1, "min": 2, "max": 3}  # as in native/loops/element.h

_UNDEFINED_FOR = {"mean": ("bool", "integer"), "min": ("complex",), "max": ("complex",)}
_NUMBER_DTYPES = [DTYPES[name] for name in ("bool", "bool", "int64", "int64", "float64", "complex128")]
_NARROWEST = {"sum": Number.INT, "prod": Number.INT, "mean": Number.FLOAT, "min": Number.BOOL, "max": Number.BOOL}
_RISKY = {"sum": [Number.LARGE_INT], "prod": [Number.INT, Number.LARGE_INT]}


@lru_cache
def fold(op: str, ranks: int) -> Fold:
    undefined = ("opaque", *_UNDEFINED_FOR.get(op, ()))
    return Fold(
        name=op,
        op=OP_CODES[op],
        divisor=ranks if op == "mean" else 1,
        dtypes=sum(1 << dtype.number for dtype in DTYPES.values() if dtype.kind not in undefined),
        number_dtypes=_NUMBER_DTYPES,
        narrowest_number=_NARROWEST[op],
        risky_numbers=sum(1 << kind for kind in _RISKY.get(op, ())),
    )


def check_fits(name: str, values: Sequence[int], op: str) -> None:
    """A fold that wraps on the way still ends at the exact result, if that fits."""
    exact = sum(values) if op == "sum" else prod(values)
    if not -(1 << 63) <= exact < 1 << 63:
        found = f"the {op} of {name} is an int of {exact.bit_length()} bits"
        raise OverflowError(f"{found}, which does not fit int64; pass floats, or use all_gather_object")
