"""The current GPU and streams of CuPy and PyTorch, and distcomm's own side streams."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any, NamedTuple

import distcomm._native as _native
from distcomm.tensors import driver
from distcomm.tensors.libraries import load_cupy

OWN_THREAD = "distcomm"  # the name of each
UNCHANGED = nullcontext()

# The numbers of a GPU's side streams. Groups share those from 0 up, since allocators cache memory for each stream.
GROUP_STREAMS = 4
# Hosts wait for that of messages, so it never waits for another stream, where it could hold up an earlier message.
FOR_UPLOADS, FOR_CAPTURES, FOR_MESSAGES, FOR_KERNELS = range(-4, 0)


def current_device() -> int:
    """The calling thread's GPU, without starting CUDA in a program that has not."""
    if torch := driver.started_torch_cuda():
        return int(torch.current_device())
    if "cupy" in sys.modules and load_cupy().is_available():
        return int(load_cupy().cuda.runtime.getDevice())
    return 0


def current_stream() -> int:
    """CuPy's."""
    return int(load_cupy().cuda.get_current_stream().ptr)


def current_streams(device: int, cupy: bool, torch: bool) -> list[int]:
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


def on_device(device: int) -> AbstractContextManager[Any]:
    """Makes a GPU current for a while; on distcomm's own threads, for good.

    A new thread starts on GPU 0, and going back there would make a context of half a gigabyte on it in every rank.
    """
    if threading.current_thread().name != OWN_THREAD:
        gpu: AbstractContextManager[Any] = load_cupy().cuda.Device(device)
        return gpu
    load_cupy().cuda.runtime.setDevice(device)
    driver.relax()  # The program's thread may be capturing a graph, which this one has no part in.
    return UNCHANGED
