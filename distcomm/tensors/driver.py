"""The functions of CUDA's driver that CuPy lacks, wraps too slowly, or calls with the GIL held.

A call can block behind a GPU that is stuck, and the watchdog then needs the GIL.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import distcomm._native as _native

LEGACY_STREAM = 1  # This handle and 0 both mean the default stream.
_LIBRARY = "libcuda.so.1"
_NO_CONTEXT, _NOT_READY = 201, 600  # statuses
_RELAXED = 2  # a capture mode


def cuda() -> Any:
    """CuPy's wrappers. Whoever has a GPU tensor has imported it."""
    return sys.modules["cupy"].cuda


def started_torch_cuda() -> Any:
    """`torch.cuda`, if the program has begun to use it. A finalizer may ask while PyTorch is being imported."""
    module = getattr(sys.modules.get("torch"), "cuda", None)
    return module if module and module.is_initialized() else None


@cache
def address_of(name: str) -> int:
    return ctypes.cast(ctypes.CDLL(_LIBRARY)[name], ctypes.c_void_p).value or 0


def call(name: str, *arguments: object) -> None:
    """An int is passed as it is. Bytes or a ctypes object are passed as a pointer to their memory."""
    if status := _native.call_driver(address_of(name), arguments):
        recover(status, _native.call_driver, address_of(name), arguments)


def record(stream: int, event: Any = None, flags: int = 0) -> Any:
    """Gives the event, or a new one, which now follows all that the stream has queued."""
    event = event or cuda().Event(disable_timing=True)
    call("cuEventRecordWithFlags", event.ptr, stream, flags)
    return event


def wait_for(event: Any, stream: int, flags: int = 0) -> None:
    call("cuStreamWaitEvent", stream, event.ptr, flags)


def is_idle(stream: int) -> bool:
    return _is_ready("cuStreamQuery", stream)


def has_happened(event: Any) -> bool:
    return _is_ready("cuEventQuery", event.ptr)


def _is_ready(query: str, handle: int) -> bool:
    """Raises if the GPU has met an error, since nothing would then ever be. CuPy's `done` hides that."""
    status = _native.call_driver(address_of(query), (handle,))
    if status == _NO_CONTEXT:
        _choose_context()
        status = _native.call_driver(address_of(query), (handle,))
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
    cuda().runtime.setDevice(cuda().runtime.getDevice())


def _check(status: int) -> None:
    if status:
        raise cuda().driver.CUDADriverError(status)


def relax(mode: int = _RELAXED) -> int:
    """Lets this thread allocate and query while a graph is being captured. Gives the mode that it had."""
    exchanged = ctypes.c_int(mode)
    call("cuThreadExchangeStreamCaptureMode", exchanged)
    return exchanged.value


@contextmanager
def relaxed() -> Iterator[None]:
    mode = relax()
    try:
        yield
    finally:
        relax(mode)
