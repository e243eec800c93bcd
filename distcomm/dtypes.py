"""The one table of dtypes."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["bool", "integer", "float", "complex", "opaque"]
SWAPPED = 1 << 16  # added to an element whose bytes lie in the other order


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    name: str
    numpy: np.dtype[Any]
    kind: Kind  # NumPy's own `kind` is no guide: bfloat16's is "V"
    size: int
    element: int  # what the engines get: size | arithmetic << 8, numbered as in native/element.h

    def __repr__(self) -> str:
        return self.name

    @property
    def partial(self) -> "DType":
        """What this dtype is combined in."""
        return DTYPES["float32"] if self.kind == "float" and self.size == 2 else self


def _table(*rows: tuple[Any, Kind]) -> dict[str, DType]:
    table = {}
    for number, (scalar, kind) in enumerate(rows, start=1):
        dtype = np.dtype(scalar)
        arithmetic = 0 if kind == "opaque" else number
        table[dtype.name] = DType(dtype.name, dtype, kind, dtype.itemsize, dtype.itemsize | arithmetic << 8)
    return table


DTYPES = _table(
    (np.bool_, "bool"),
    (np.int8, "integer"),
    (np.int16, "integer"),
    (np.int32, "integer"),
    (np.int64, "integer"),
    (np.uint8, "integer"),
    (np.uint16, "integer"),
    (np.uint32, "integer"),
    (np.uint64, "integer"),
    (np.float16, "float"),
    (ml_dtypes.bfloat16, "float"),
    (np.float32, "float"),
    (np.float64, "float"),
    (np.complex64, "complex"),
    (np.complex128, "complex"),
    (ml_dtypes.float8_e4m3fn, "opaque"),
    (ml_dtypes.float8_e5m2, "opaque"),
)
_KNOWN: dict[object, DType] = {dtype.numpy: dtype for dtype in DTYPES.values()}


def element_size(element: int) -> int:
    return element & 0xFF


def element_number(element: int) -> int:
    return element >> 8 & 0xFF


def find_dtype(dtype: Any) -> DType:
    """The entry for a NumPy or PyTorch dtype, or for anything that NumPy takes as one."""
    found = _KNOWN.get(dtype)
    if found is None:
        name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else np.dtype(dtype).name
        if name not in DTYPES:
            raise TypeError(f"dtype {dtype} is not supported; these are: {', '.join(DTYPES)}")
        found = _KNOWN[dtype] = DTYPES[name]
    return found
