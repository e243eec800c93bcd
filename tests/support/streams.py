"""CUDA streams for both GPU libraries, and a way to keep one busy."""

import contextlib
import functools
import gc
import threading

import numpy as np

_STREAMS = []  # PyTorch's allocator goes on using a stream's handle, so none is ever destroyed.


@functools.cache
def _spin_kernel():
    import cupy

    source = 'extern "C" __global__ void spin(long long n) { long long t = clock64(); while (clock64() - t < n); }'
    return cupy.RawKernel(source, "spin")


def made_current(kind, stream):
    """A context in which CuPy's `stream` is current in `kind`'s library alone."""
    if kind.name == "cupy":
        return stream
    import torch

    return torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr))


@contextlib.contextmanager
def user_stream(kind):
    """Makes a new non-blocking stream current, and yields CuPy's handle on it."""
    import cupy

    cupy.cuda.Device().synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    _STREAMS.append(stream)
    with made_current(kind, stream):
        yield stream
    stream.synchronize()


@contextlib.contextmanager
def default_stream(kind):
    """As `user_stream`, for the default stream."""
    import cupy

    stream = cupy.cuda.Stream.null
    with stream if kind.name == "cupy" else _torchs_default_stream():
        yield stream
    stream.synchronize()


def _torchs_default_stream():
    import torch

    return torch.cuda.stream(torch.cuda.default_stream())


def keep_busy(stream, milliseconds):
    with stream:
        _spin_kernel()((1,), (1,), (np.int64(milliseconds * 2_000_000),))


@contextlib.contextmanager
def stalled(stream):
    """The stream goes no further until the block ends. If that takes 20 s, the block has waited for the stream."""
    go_on, timed_out = threading.Event(), []
    stream.launch_host_func(lambda _: go_on.wait(20) or timed_out.append(True), None)
    try:
        yield
    finally:
        go_on.set()
    stream.synchronize()
    assert not timed_out, "the host waited for the GPU"


def captured(kind, job):
    """Captures the job in a graph of `kind`'s library. Gives the function that replays it on the current stream."""
    gc.collect()  # Freeing an earlier test's graph in the middle would spoil the capture.
    if kind.name != "cupy":
        import torch

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.zeros(1, device="cuda")  # PyTorch warns of an empty graph.
            job()
        return graph.replay
    with user_stream(kind) as stream:
        stream.begin_capture()
        try:
            job()
        finally:
            graph = stream.end_capture()
    return graph.launch
