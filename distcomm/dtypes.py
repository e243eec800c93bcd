"""The one table of dtypes."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

import numpy as np

Kind = Literal["bool", "integer", "float", "complex", "opaque"]
SWAPPED = 1 << 16  # added to an element whose bytes lie in the other order


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Kind  # NumPy's own `kind` is no guide: bfloat16's is "V"
    size: int
    element: int  # what the engines get: size | arithmetic << 8, numbered as in native/element.h

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name not in np.sctypeDict:
            import_module("ml_dtypes")  # it registers the rest; that can take a second, so not before it is needed
        return np.dtype(self.name)

    @property
    def partial(self) -> "DType":
        """What this dtype is combined in."""
        return DTYPES["float32"] if self.kind == "float" and self.size == 2 else self


def _table(*rows: tuple[str, Kind, int]) -> dict[str, DType]:
    return {
        name: DType(name, kind, size, size | (0 if kind == "opaque" else number) << 8)
        for number, (name, kind, size) in enumerate(rows, start=1)
    }


DTYPES = _table(
    ("bool", "bool", 1),
    ("int8", "integer", 1),
    ("int16", "integer", 2),
    ("int32", "integer", 4),
    ("int64", "integer", 8),
    ("uint8", "integer", 1),
    ("uint16", "integer", 2),
    ("uint32", "integer", 4),
    ("uint64", "integer", 8),
    ("float16", "float", 2),
    ("bfloat16", "float", 2),
    ("float32", "float", 4),
    ("float64", "float", 8),
    ("complex64", "complex", 8),
    ("complex128", "complex", 16),
    ("float8_e4m3fn", "opaque", 1),
    ("float8_e5m2", "opaque", 1),
)
_KNOWN: dict[object, DType] = dict(DTYPES.items())


def element_size(element: int) -> int:
    return element & 0xFF


def element_number(element: int) -> int:
    return element >> 8 & 0xFF


def find_dtype(dtype: Any) -> DType:
    """The entry for a NumPy or PyTorch dtype, or for anything that NumPy takes as one."""
    if type(dtype).__hash__ is None:
        raise TypeError(f"dtype {dtype!r} is not supported; these are: {', '.join(DTYPES)}")
    found = _KNOWN.get(dtype)
    if found is None:
        name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else np.dtype(dtype).name
        if name not in DTYPES:
            raise TypeError(f"dtype {dtype} is not supported; these are: {', '.join(DTYPES)}")
        found = _KNOWN[dtype] = DTYPES[name]
    return found
