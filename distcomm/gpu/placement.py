"""Which GPU and stream a plan's work goes on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import distcomm._native as _native
from distcomm.gpu.graphs import is_capturing
from distcomm.gpu.handoff import Handoff
from distcomm.gpu.streams import UNCHANGED, current_streams, on_device, using
from distcomm.tensors import driver
from distcomm.tensors.driver import LEGACY_STREAM, record, wait_for
from distcomm.tensors.libraries import load_cupy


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
        return any(map(is_capturing, current_streams(self.device, self._cupy or not self._torch, self._torch)))

    def entered(self, handoff: Handoff | None = None, allocates: bool = False) -> AbstractContextManager[None]:
        """Makes the device and the right stream CuPy's current ones, for a while."""
        if handoff:
            return handoff.aside(self.device, self._cupy, self._torch, allocates)
        return UNCHANGED if self.stream() == self._get_stream().ptr else self._in_line()

    @contextmanager
    def _in_line(self) -> Iterator[None]:
        """With tensors of both libraries, each keeps its own stream current, and so allocates results for that one."""
        with on_device(self.device), driver.relaxed():
            stream, *others = current_streams(self.device, self._cupy or not self._torch, self._torch)
            others = [other for other in others if other != stream]
            for other in others:
                wait_for(record(other), stream)
            with using(stream):
                yield
            for other in others:
                wait_for(record(stream), other)
