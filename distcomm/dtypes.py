"""The one table of dtypes, and the other NumPy dtypes, which can only be moved on the host."""

import ast
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import count
from typing import Any, Literal

import numpy as np

Kind = Literal["bool", "integer", "float", "complex", "opaque"]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    number: int  # It is the place in the table. Other dtypes get later numbers, which only this process knows.
    kind: Kind  # NumPy's own `kind` is no guide: bfloat16's is "V"
    size: int
    element: int  # what the engines get: size | arithmetic << 8, numbered as in native/loops/element.h
    text: str = ""  # A dtype outside the table travels in this form.

    def __repr__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_dtype(self.text or repr(self.name))

    @property
    def partial(self) -> "DType":
        """What this dtype is combined in."""
        return DTYPES["float32"] if self.kind == "float" and self.size == 2 else self


@cache  # Python 3.11's cached_property takes a lock, which a forked child may inherit held.
def _numpy_dtype(text: str) -> np.dtype[Any]:
    specification: Any = ast.literal_eval(text)
    try:
        found: np.dtype[Any] = np.dtype(specification)
    except TypeError:
        import_module("ml_dtypes")  # it registers the rest; that can take a second, so not before it is needed
        found = np.dtype(specification)
    return found


def _table(*rows: tuple[str, Kind, int]) -> dict[str, DType]:
    return {
        name: DType(name, number, kind, size, size | (0 if kind == "opaque" else number + 1) << 8)
        for number, (name, kind, size) in enumerate(rows)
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


_OTHERS: dict[np.dtype[Any], DType] = {}
_numbers = count(len(DTYPES))


def host_dtype(dtype: np.dtype[Any]) -> DType:
    """The entry for a NumPy array's dtype. Outside the table, an element is moved as several words."""
    if known := _OTHERS.get(dtype) or DTYPES.get(dtype.name):
        return known
    if dtype.hasobject or not dtype.itemsize:
        why = "its elements refer to other memory" if dtype.hasobject else "its elements have no size"
        raise TypeError(f"dtype {dtype} is not supported, since {why}; use all_gather_object or broadcast_object")
    word = min(dtype.itemsize & -dtype.itemsize, 16)
    made = DType(str(dtype), next(_numbers), "opaque", dtype.itemsize, word, repr(_specification(dtype)))
    if made.numpy != dtype:
        raise TypeError(f"dtype {dtype} is not supported, since another rank could not make it from its name")
    return _OTHERS.setdefault(dtype, made)


def read_dtype(text: str) -> DType:
    return host_dtype(_numpy_dtype(text))


def _specification(dtype: np.dtype[Any]) -> object:
    """Plain values that `np.dtype` takes. NumPy's own `descr` loses padding, and the names of added types."""
    if dtype.subdtype:
        return _specification(dtype.subdtype[0]), dtype.shape
    if dtype.names is None or dtype.fields is None:
        return dtype.name if dtype.isbuiltin == 2 else dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [_specification(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) == 3 else None for field in fields],
        "itemsize": dtype.itemsize,
    }
