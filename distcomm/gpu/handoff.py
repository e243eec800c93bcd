"""The streams and the memory of an async call."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import distcomm._native as _native
from distcomm.gpu.graphs import is_capturing
from distcomm.gpu.streams import (
    FOR_CAPTURES,
    FOR_MESSAGES,
    UNCHANGED,
    current_device,
    current_stream,
    current_streams,
    on_device,
    side_stream,
    using,
)
from distcomm.tensors import driver, gpu_memory
from distcomm.tensors.driver import has_happened, record, wait_for
from distcomm.tensors.libraries import load_torch
from distcomm.tensors.view import HOST


@cache
def _for_torch(device: int, stream: int) -> Any:
    return load_torch().cuda.ExternalStream(stream, device)


class Handoff:
    """Carries an async call from the caller's streams to a side stream, and back to those of whoever waits for it."""

    def __init__(self, *readings: _native.Tensors, side: int, trusts_streams: bool = False) -> None:
        """A caller that `trusts_streams` guards its tensors itself, as torch.distributed asks of its callers."""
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
            self._streams = current_streams(self.device, self._cupy, self._torch)
            self.captured = any(map(is_capturing, self._streams))
            self._issued = [record(stream) for stream in self._streams]

    @contextmanager
    def aside(self, device: int, cupy: bool, torch: bool, allocates: bool) -> Iterator[None]:
        """Makes the side stream current. New results belong to it, so `Work.wait` has to say where they are used."""
        self.device, self._cupy, self._torch = device, self._cupy or cupy, self._torch or torch
        with on_device(device), driver.relaxed() if self.captured else UNCHANGED:
            stream = side_stream(device, FOR_CAPTURES if self.captured else self.side).ptr
            while self._issued and self.side != FOR_MESSAGES:
                wait_for(self._issued.pop(), stream)
            # PyTorch is slow to change its stream, and needs to know of this one only to allocate.
            in_torch = load_torch().cuda.stream(_for_torch(device, stream)) if torch and allocates else UNCHANGED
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
            self._held.append(gpu_memory.hold(tensors.addresses(), tensors, nbytes, current_stream()))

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
            streams = current_streams(self.device, self._cupy, self._torch)
            if not self.captured or is_capturing(side_stream(self.device, FOR_CAPTURES).ptr):
                for stream in streams:
                    wait_for(self._finished, stream)
        self._captured_tensors.clear()
        held_so_far, self._held = self._held, []
        if streams == self._streams:  # It is now as if the call had been queued on those.
            for held in held_so_far:
                gpu_memory.let_go(held)
                if not self._trusts_streams:
                    with on_device(self.device):
                        gpu_memory.guard(held.memory, held.nbytes, streams[0])
