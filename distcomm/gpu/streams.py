"""Which GPU and stream a call's work goes on."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any, NamedTuple

import distcomm._native as _native
from distcomm.gpu.graphs import LEGACY_STREAM, is_capturing
from distcomm.tensors import driver, gpu_memory
from distcomm.tensors.gpu_memory import has_happened
from distcomm.tensors.libraries import load_cupy, load_torch
from distcomm.tensors.view import HOST

OWN_THREAD = "distcomm"  # the name of each
_UNCHANGED = nullcontext()

# The numbers of a GPU's side streams. Groups share those from 0 up, since allocators cache memory for each stream.
GROUP_STREAMS = 4
# Hosts wait for that of messages, so it never waits for another stream, where it could hold up an earlier message.
FOR_UPLOADS, FOR_CAPTURES, FOR_MESSAGES, FOR_KERNELS = range(-4, 0)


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


def _current_streams(device: int, cupy: bool, torch: bool) -> list[int]:
    """Those of the libraries that are asked for."""
    streams = [load_cupy().cuda.get_current_stream(device).ptr] if cupy else []
    return [*streams, _native.torch_stream(device)] if torch else streams


class _Handle(NamedTuple):
    stream: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream


def cupy_stream(stream: int) -> Any:
    """CuPy's object for a stream of the current GPU."""
    cuda = load_cupy().cuda
    current = cuda.get_current_stream()
    return current if stream == current.ptr else _for_cupy(cuda.runtime.getDevice(), stream)


@lru_cache(maxsize=256)
def _for_cupy(device: int, stream: int) -> Any:
    return load_cupy().cuda.Stream.from_external(_Handle(stream))


@contextmanager
def using(stream: int) -> Iterator[None]:
    """Makes it CuPy's current stream for a while. Leaving CuPy's own `with` would undo the program's `Stream.use`."""
    previous = load_cupy().cuda.get_current_stream()
    try:
        cupy_stream(stream).use()
        yield
    finally:
        previous.use()


@cache
def side_stream(device: int, number: int) -> Any:
    """The device is current. The stream is never destroyed, since PyTorch's allocator goes on using its handle."""
    return load_cupy().cuda.Stream(non_blocking=True)


@cache
def _for_torch(device: int, stream: int) -> Any:
    return load_torch().cuda.ExternalStream(stream, device)


def record(stream: int, event: Any = None, flags: int = 0) -> Any:
    """Gives the event, or a new one, which now follows all that the stream has queued."""
    event = event or load_cupy().cuda.Event(disable_timing=True)
    driver.call("cuEventRecordWithFlags", event.ptr, stream, flags)
    return event


def wait_for(event: Any, stream: int, flags: int = 0) -> None:
    driver.call("cuStreamWaitEvent", stream, event.ptr, flags)


def on_device(device: int) -> AbstractContextManager[Any]:
    """Makes a GPU current for a while; on distcomm's own threads, for good.

    A new thread starts on GPU 0, and going back there would make a context of half a gigabyte on it in every rank.
    """
    if threading.current_thread().name != OWN_THREAD:
        gpu: AbstractContextManager[Any] = load_cupy().cuda.Device(device)
        return gpu
    load_cupy().cuda.runtime.setDevice(device)
    driver.relax()  # The program's thread may be capturing a graph, which this one has no part in.
    return _UNCHANGED


class Handoff:
    """Carries an async call from the caller's streams to a side stream, and back to those of whoever waits for it."""

    def __init__(self, *readings: _native.Tensors, side: int, trusts_streams: bool = False) -> None:
        """`trusts_streams` is as in `needs_holding`."""
        self.device = max(tensors.device for tensors in readings)
        self.has_gpu_tensors, self.captured = self.device != HOST, False
        self.side, self._trusts_streams = side, trusts_streams
        self.has_inputs = any(tensors.inputs for tensors in readings)
        self._streams: list[int] = []
        self._issued: list[Any] = []  # These events mark the caller's place in those streams.
        self._finished: Any = None
        self._held: list[gpu_memory.Held] = []
        self._captured_tensors: list[_native.Tensors] = []
        self._cupy = any(tensors.cupy_device != HOST for tensors in readings)
        self._torch = any(tensors.torch_device != HOST for tensors in readings)
        if not self.has_gpu_tensors:
            self.device = current_device()
            return
        with on_device(self.device):
            self._streams = _current_streams(self.device, self._cupy, self._torch)
            self.captured = any(map(is_capturing, self._streams))
            self._issued = [record(stream) for stream in self._streams]

    @contextmanager
    def aside(self, device: int, cupy: bool, torch: bool, allocates: bool) -> Iterator[None]:
        """Makes the side stream current. New results belong to it, so `Work.wait` has to say where they are used."""
        self.device, self._cupy, self._torch = device, self._cupy or cupy, self._torch or torch
        with on_device(device), driver.relaxed() if self.captured else _UNCHANGED:
            stream = side_stream(device, FOR_CAPTURES if self.captured else self.side).ptr
            while self._issued and self.side != FOR_MESSAGES:
                wait_for(self._issued.pop(), stream)
            # PyTorch is slow to change its stream, and needs to know of this one only to allocate.
            in_torch = load_torch().cuda.stream(_for_torch(device, stream)) if torch and allocates else _UNCHANGED
            try:
                with using(stream), in_torch:
                    yield
            finally:
                self._finished = record(stream, self._finished)

    def hold(self, tensors: _native.Tensors, nbytes: int) -> None:
        """Keeps tensors that the side stream, which is current, has been given work on."""
        if self.captured:
            self._captured_tensors.append(tensors)  # The graph's allocator must not reuse them before `join`.
        else:
            self._held.append(gpu_memory.hold(tensors.addresses(), tensors, nbytes, cupy_stream(current_stream())))

    def is_reached(self) -> bool:
        """Whether the caller's streams have done what they had queued before the call."""
        with on_device(self.device):
            return all(map(has_happened, self._issued))

    def has_finished(self) -> bool:
        if not self._finished or self.captured:
            return True
        with on_device(self.device):
            return has_happened(self._finished)

    def join(self) -> None:
        """Makes the current streams wait for the side stream's work."""
        if not self._finished:
            return
        with on_device(self.device):
            streams = _current_streams(self.device, self._cupy, self._torch)
            if not self.captured or is_capturing(side_stream(self.device, FOR_CAPTURES).ptr):
                for stream in streams:
                    wait_for(self._finished, stream)
        self._captured_tensors.clear()
        if streams == self._streams and not any(needs_holding(stream, self._trusts_streams) for stream in streams):
            for held in self._held:
                gpu_memory.let_go(held)
        self._held.clear()


def needs_holding(stream: int, trusts_streams: bool) -> bool:
    """Whether tensors that are used on this stream may have been allocated for another, which could reuse them early.

    A program that has tensors of side streams must already guard them for the default stream's own kernels. One that
    `trusts_streams` guards them for all, as torch.distributed asks of its callers.
    """
    return stream > LEGACY_STREAM and not trusts_streams


class Placement:
    """The GPU of a plan, and the libraries whose streams it must follow."""

    __slots__ = ("_cupy", "_get_device", "_get_stream", "_torch", "device")

    def __init__(self, device: int, cupy: bool, torch: bool) -> None:
        self.device, self._cupy, self._torch = device, cupy, torch
        cuda = load_cupy().cuda
        self._get_device, self._get_stream = cuda.runtime.getDevice, cuda.get_current_stream

    def stream(self) -> int | None:
        """The one stream that the work belongs on, if there is such, its GPU is current, and it is not captured."""
        if self._get_device() != self.device:
            return None
        stream: int = _native.torch_stream(self.device) if self._torch else self._get_stream().ptr
        if self._torch and self._cupy and stream != self._get_stream().ptr:
            return None
        return None if stream > LEGACY_STREAM and is_capturing(stream) else stream

    def is_captured(self, handoff: Handoff | None) -> bool:
        if handoff:
            return handoff.captured
        return any(map(is_capturing, _current_streams(self.device, self._cupy or not self._torch, self._torch)))

    def entered(self, handoff: Handoff | None = None, allocates: bool = False) -> AbstractContextManager[None]:
        """Makes the device and the right stream CuPy's current ones, for a while."""
        if handoff:
            return handoff.aside(self.device, self._cupy, self._torch, allocates)
        return _UNCHANGED if self.stream() == self._get_stream().ptr else self._in_line()

    @contextmanager
    def _in_line(self) -> Iterator[None]:
        """With tensors of both libraries, each keeps its own stream current, and so allocates results for that one."""
        with on_device(self.device), driver.relaxed():
            stream, *others = _current_streams(self.device, self._cupy or not self._torch, self._torch)
            others = [other for other in others if other != stream]
            for other in others:
                wait_for(record(other), stream)
            with using(stream):
                yield
            for other in others:
                wait_for(record(stream), other)
