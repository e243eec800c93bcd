"""The functions of CUDA's driver that CuPy lacks, wraps too slowly, or calls with the GIL held.

A call can block behind a GPU that is stuck, and the watchdog then needs the GIL.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

_LIBRARY = "libcuda.so.1"
_NO_CONTEXT, _NOT_READY = 201, 600  # statuses
_RELAXED = 2  # a capture mode
_ARGUMENTS: dict[str, list[Any]] = {
    "cuCtxGetCurrent": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventRecordWithFlags": [c_void_p, c_void_p, c_uint],
    "cuGraphRetainUserObject": [c_void_p, c_void_p, c_uint, c_uint],
    "cuIpcCloseMemHandle": [c_void_p],
    "cuMemHostGetDevicePointer_v2": [c_void_p, c_void_p, c_uint],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuStreamBatchMemOp_v2": [c_void_p, c_uint, c_void_p, c_uint],
    "cuStreamGetCaptureInfo_v2": [c_void_p] * 6,
    "cuStreamIsCapturing": [c_void_p, c_void_p],
    "cuStreamQuery": [c_void_p],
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


def is_ready(query: str, handle: int) -> bool:
    """Raises if the GPU has met an error, since nothing would then ever be. CuPy's `done` hides that."""
    function = _function(query)
    status = function(handle)
    if status == _NO_CONTEXT:
        _choose_context()
        status = function(handle)
    _check(0 if status == _NOT_READY else status)
    return not status


def recover(status: int, function: Any, *arguments: Any) -> None:
    """Raises the error that a function has met, unless it was only the thread's first use of the GPU."""
    if status == _NO_CONTEXT:
        _choose_context()
        status = function(*arguments)
    _check(status)


def _choose_context() -> None:
    """A new thread has a current device, but no context until it chooses one."""
    runtime = sys.modules["cupy"].cuda.runtime
    runtime.setDevice(runtime.getDevice())


def _check(status: int) -> None:
    if status:
        raise sys.modules["cupy"].cuda.driver.CUDADriverError(status)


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
