"""NumPy arrays over the memory of other DLPack producers."""

import ctypes
from typing import Any

import numpy as np

from distcomm.dtypes import DTYPES

# NumPy refuses these type codes, so they cross as unsigned integers and get their dtype back afterwards.
_UNSIGNED = 1
_UNKNOWN_TO_NUMPY = {4: "bfloat16", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Disguised:
    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.true_dtype: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        name = _name(capsule)
        code = ctypes.c_uint8.from_address(_pointer(capsule, name) + _CODE_OFFSETS[name])
        if code.value in _UNKNOWN_TO_NUMPY:
            self.true_dtype, code.value = _UNKNOWN_TO_NUMPY[code.value], _UNSIGNED
        return capsule


def host_array(producer: Any) -> Any:
    disguised = _Disguised(producer)
    array = np.from_dlpack(disguised)
    return array.view(DTYPES[disguised.true_dtype].numpy) if disguised.true_dtype else array
