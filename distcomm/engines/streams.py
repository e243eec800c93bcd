"""Which GPU and stream a call's work goes on."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from distcomm import _native
from distcomm.tensors.libraries import load_cupy, load_torch
from distcomm.tensors.view import HOST

_UNCHANGED = nullcontext()
_NOT_READY = 600  # the runtime's status
_side = threading.local()


def current_device() -> int:
    """The calling thread's GPU, without starting CUDA in a program that has not."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    if "cupy" in sys.modules and load_cupy().is_available():
        return int(load_cupy().cuda.runtime.getDevice())
    return 0


def current_stream() -> int:
    """CuPy's."""
    return int(load_cupy().cuda.get_current_stream().ptr)


class _Handle(NamedTuple):
    stream: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream


def cupy_stream(stream: int) -> Any:
    """CuPy's object for a stream of the current GPU."""
    cuda = load_cupy().cuda
    return cuda.get_current_stream() if stream == current_stream() else cuda.Stream.from_external(_Handle(stream))


def _is_ready(status: int) -> bool:
    """Raises if the GPU has met an error, since nothing would then ever be. CuPy's `done` hides that."""
    if status not in (0, _NOT_READY):
        raise load_cupy().cuda.runtime.CUDARuntimeError(status)
    return not status


def is_idle(stream: int) -> bool:
    return _is_ready(load_cupy().cuda.runtime.streamQuery(stream))


def has_happened(event: Any) -> bool:
    return _is_ready(load_cupy().cuda.runtime.eventQuery(event.ptr))


def _torch_stream(device: int) -> Any:
    return cupy_stream(_native.torch_stream(device))


def _event_on(stream: Any) -> Any:
    return stream.record(load_cupy().cuda.Event(disable_timing=True))


class Handoff:
    """Carries the caller's place in its streams to the thread that does the work."""

    def __init__(self, tensors: _native.Tensors) -> None:
        self.device = max(tensors.cupy_device, tensors.torch_device)
        self.events = []
        if self.device == HOST:
            self.device = current_device()
            return
        cupy = load_cupy()
        with cupy.cuda.Device(self.device):
            if tensors.cupy_device != HOST:
                self.events.append(_event_on(cupy.cuda.get_current_stream()))
            if tensors.torch_device != HOST:
                self.events.append(_event_on(_torch_stream(self.device)))


class Placement:
    """The GPU of a plan, and the libraries whose streams it must follow."""

    def __init__(self, device: int, libraries: set[str]) -> None:
        self.device = device
        self._torch, self._cupy = "torch" in libraries, "cupy" in libraries
        if device != HOST:
            self._get_device, self._get_stream = load_cupy().cuda.runtime.getDevice, load_cupy().cuda.get_current_stream

    def stream(self) -> int | None:
        """The one stream that the work belongs on, if there is such and its GPU is current."""
        if self._get_device() != self.device:
            return None
        stream: int = _native.torch_stream(self.device) if self._torch else self._get_stream().ptr
        return None if self._torch and self._cupy and stream != self._get_stream().ptr else stream

    def entered(self, handoff: Handoff | None = None) -> AbstractContextManager[None]:
        """Makes the device and the right stream CuPy's current ones, for a while."""
        if self.device == HOST or (not handoff and self.stream() == self._get_stream().ptr):
            return _UNCHANGED
        return self._aside(handoff) if handoff else self._in_line()

    @contextmanager
    def _in_line(self) -> Iterator[None]:
        cupy = load_cupy()
        with cupy.cuda.Device(self.device):
            own = cupy.cuda.get_current_stream()
            stream = _torch_stream(self.device) if self._torch else own
            both = self._cupy and stream.ptr != own.ptr
            if both:
                stream.wait_event(_event_on(own))
            with stream:
                yield
            if both:
                own.wait_event(_event_on(stream))

    @contextmanager
    def _aside(self, handoff: Handoff) -> Iterator[None]:
        """The work is complete on leaving, so whatever the caller does after `wait` comes after it, on any stream."""
        cupy = load_cupy()
        with ExitStack() as stack:
            stack.enter_context(cupy.cuda.Device(self.device))
            if self.device not in vars(_side).setdefault("streams", {}):
                _side.streams[self.device] = cupy.cuda.Stream(non_blocking=True)
            stream = stack.enter_context(_side.streams[self.device])
            if self._torch:
                torch = load_torch()
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, self.device)))
            for event in handoff.events:
                stream.wait_event(event)
            yield
            stream.synchronize()


def adopt(tensors: list[Any]) -> None:
    """Tells PyTorch's allocator that results made on a side stream are now used on the current one."""
    for tensor in tensors:
        if getattr(tensor, "is_cuda", False):
            tensor.record_stream(load_torch().cuda.current_stream(tensor.device))
