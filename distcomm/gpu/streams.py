"""Which GPU and stream a call's work goes on."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import distcomm._native as _native
from distcomm.tensors.gpu_memory import event_on
from distcomm.tensors.libraries import load_cupy, load_torch
from distcomm.tensors.view import HOST

OWN_THREAD = "distcomm"  # the name of each
_UNCHANGED = nullcontext()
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


def _torch_stream(device: int) -> Any:
    return cupy_stream(_native.torch_stream(device))


def on_device(device: int) -> AbstractContextManager[Any]:
    """Makes a GPU current for a while; on distcomm's own threads, for good.

    A new thread starts on GPU 0, and going back there would make a context of half a gigabyte on it in every rank.
    """
    gpu: AbstractContextManager[Any] = load_cupy().cuda.Device(device)
    if threading.current_thread().name != OWN_THREAD:
        return gpu
    load_cupy().cuda.runtime.setDevice(device)
    return _UNCHANGED


class Handoff:
    """Carries the caller's place in its streams to the thread that does the work."""

    def __init__(self, tensors: _native.Tensors) -> None:
        self.device = tensors.device
        self.events = []
        if self.device == HOST:
            self.device = current_device()
            return
        cupy = load_cupy()
        with on_device(self.device):
            if tensors.cupy_device != HOST:
                self.events.append(event_on(cupy.cuda.get_current_stream()))
            if tensors.torch_device != HOST:
                self.events.append(event_on(_torch_stream(self.device)))


class Placement:
    """The GPU of a plan, and the libraries whose streams it must follow."""

    def __init__(self, device: int, cupy: bool, torch: bool) -> None:
        self.device, self._cupy, self._torch = device, cupy, torch
        self._get_device, self._get_stream = load_cupy().cuda.runtime.getDevice, load_cupy().cuda.get_current_stream

    def stream(self) -> int | None:
        """The one stream that the work belongs on, if there is such and its GPU is current."""
        if self._get_device() != self.device:
            return None
        stream: int = _native.torch_stream(self.device) if self._torch else self._get_stream().ptr
        return None if self._torch and self._cupy and stream != self._get_stream().ptr else stream

    def entered(self, handoff: Handoff | None = None) -> AbstractContextManager[None]:
        """Makes the device and the right stream CuPy's current ones, for a while."""
        if not handoff and self.stream() == self._get_stream().ptr:
            return _UNCHANGED
        return self._aside(handoff) if handoff else self._in_line()

    @contextmanager
    def _in_line(self) -> Iterator[None]:
        """With tensors of both libraries, each keeps its own stream current, and so allocates results for that one."""
        with on_device(self.device):
            own = load_cupy().cuda.get_current_stream()
            torch_stream = _torch_stream(self.device) if self._torch else own
            stream = own if self._cupy else torch_stream
            if stream.ptr != torch_stream.ptr:
                stream.wait_event(event_on(torch_stream))
            with stream:
                yield
            if stream.ptr != torch_stream.ptr:
                torch_stream.wait_event(event_on(stream))

    @contextmanager
    def _aside(self, handoff: Handoff) -> Iterator[None]:
        """The work is complete on leaving, so whatever the caller does after `wait` comes after it, on any stream.

        New results belong to the side stream, so `wait` has to say on which stream they are used.
        """
        cupy = load_cupy()
        with ExitStack() as stack:
            stack.enter_context(on_device(self.device))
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
