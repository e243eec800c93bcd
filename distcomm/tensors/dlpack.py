"""NumPy and CuPy arrays over the memory of other DLPack producers."""

import ctypes
from typing import Any

import numpy as np

from distcomm.dtypes import DTYPES

_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)  # each with its pinned or managed variant
_READ_ONLY, _IS_COPIED = 1, 2  # flags

# NumPy refuses these type codes, so they cross as unsigned integers and get their dtype back afterwards.
_UNSIGNED = 1
_UNKNOWN_TO_NUMPY = {4: "bfloat16", 10: "float8_e4m3fn", 12: "float8_e5m2"}

# Where fields lie in the structs of dlpack.h, in bytes. Only a versioned capsule has flags.
_VERSIONED = b"dltensor_versioned"
_FLAGS_OFFSET = 24
_CODE_OFFSETS = {b"dltensor": 20, _VERSIONED: 52}

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_on_gpu(producer: Any) -> bool:
    device_type, _ = producer.__dlpack_device__()
    if device_type not in _HOST_DEVICES + _CUDA_DEVICES:
        raise TypeError(f"DLPack device type {device_type!r} is neither the host nor a CUDA GPU")
    return device_type in _CUDA_DEVICES


class Checked:
    """A producer whose capsules are checked on their way to NumPy or CuPy, which would write to a copy unawares."""

    def __init__(self, producer: Any, writing: bool) -> None:
        self._producer, self._writing = producer, writing

    def __dlpack_device__(self) -> Any:
        return self._producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        if self._writing and "copy" in options:
            options["copy"] = False
        capsule = self._producer.__dlpack__(**options)
        name = _name(capsule)
        address, flags = _pointer(capsule, name), _READ_ONLY
        if name == _VERSIONED:
            if (major := ctypes.c_uint32.from_address(address).value) != 1:
                raise ValueError(f"it exports version {major} of DLPack, not version 1")
            flags = ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value
        if self._writing and flags & _IS_COPIED:
            raise ValueError("it exports a copy of its memory, so the result would be lost")
        if self._writing and flags & _READ_ONLY:
            rule = "must be writable" if name == _VERSIONED else "would have to export DLPack 1.0 to be writable"
            raise ValueError(f"it is read-only, but {rule}")
        return capsule


class _Disguised(Checked):
    true_dtype: str | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = super().__dlpack__(**options)
        name = _name(capsule)
        code = ctypes.c_uint8.from_address(_pointer(capsule, name) + _CODE_OFFSETS[name])
        if code.value in _UNKNOWN_TO_NUMPY:
            self.true_dtype, code.value = _UNKNOWN_TO_NUMPY[code.value], _UNSIGNED
        return capsule


def host_array(producer: Any, writing: bool) -> Any:
    disguised = _Disguised(producer, writing)
    array = np.from_dlpack(disguised)
    return array.view(DTYPES[disguised.true_dtype].numpy) if disguised.true_dtype else array
