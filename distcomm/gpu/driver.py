"""The functions of CUDA's driver that CuPy lacks, or wraps too slowly for every call."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from distcomm.tensors.libraries import load_cupy

_LIBRARY = "libcuda.so.1"
_NO_CONTEXT = 201  # a status
_RELAXED = 2  # a capture mode
_ARGUMENTS: dict[str, list[Any]] = {
    "cuEventRecordWithFlags": [c_void_p, c_void_p, c_uint],
    "cuGraphRetainUserObject": [c_void_p, c_void_p, c_uint, c_uint],
    "cuMemHostGetDevicePointer_v2": [c_void_p, c_void_p, c_uint],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuStreamBatchMemOp_v2": [c_void_p, c_uint, c_void_p, c_uint],
    "cuStreamGetCaptureInfo_v2": [c_void_p] * 6,
    "cuStreamIsCapturing": [c_void_p, c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuThreadExchangeStreamCaptureMode": [c_void_p],
    "cuUserObjectCreate": [c_void_p, c_void_p, c_void_p, c_uint, c_uint],
}


@cache
def _function(name: str) -> Any:
    function = ctypes.CDLL(_LIBRARY)[name]
    function.argtypes = _ARGUMENTS[name]
    return function


@cache
def address_of(name: str) -> int:
    return ctypes.cast(ctypes.CDLL(_LIBRARY)[name], c_void_p).value or 0


def call(name: str, *arguments: Any) -> None:
    function = _function(name)
    if status := function(*arguments):
        recover(status, function, *arguments)


def recover(status: int, function: Any, *arguments: Any) -> None:
    """Raises the error that a function has met, unless it was only the thread's first use of the GPU."""
    cuda = load_cupy().cuda
    if status == _NO_CONTEXT:  # A new thread has a current device, but no context until it chooses one.
        cuda.runtime.setDevice(cuda.runtime.getDevice())
        status = function(*arguments)
    if status:
        raise cuda.driver.CUDADriverError(status)


def relax(mode: int = _RELAXED) -> int:
    """Lets this thread allocate and query while a graph is being captured. Gives the mode that it had."""
    exchanged = ctypes.c_int(mode)
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(exchanged))
    return exchanged.value


@contextmanager
def relaxed() -> Iterator[None]:
    mode = relax()
    try:
        yield
    finally:
        relax(mode)
