"""Keeps GPU memory from being reused while a stream still needs it.

CuPy's and PyTorch's allocators reuse a dropped block at once, for new work on the stream that it was allocated on. That
is safe only if no other stream has work queued on it. Whoever puts memory to use on another stream must say so here.
"""

import sys
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_NOT_READY = 600  # the runtime's status


@dataclass
class _Dropped:
    memory: object
    device: int
    stream: Any
    event: Any = None  # It follows all that the stream had queued when the memory was dropped.


_dropped: deque[_Dropped] = deque()


def _cuda() -> Any:
    return sys.modules["cupy"].cuda


def _is_ready(status: int) -> bool:
    """Raises if the GPU has met an error, since nothing would then ever be. CuPy's `done` hides that."""
    if status not in (0, _NOT_READY):
        raise _cuda().runtime.CUDARuntimeError(status)
    return not status


def is_idle(stream: int) -> bool:
    return _is_ready(_cuda().runtime.streamQuery(stream))


def has_happened(event: Any) -> bool:
    return _is_ready(_cuda().runtime.eventQuery(event.ptr))


def event_on(stream: Any) -> Any:
    return stream.record(_cuda().Event(disable_timing=True))


def keep(memory: object, *, after: object, device: int, stream: Any) -> None:
    """Keeps `memory` until the object `after` is dropped, and `stream` has done all that it had queued by then."""
    weakref.finalize(after, _drop, _Dropped(memory, device, stream)).atexit = False


def used_on_current_stream(tensor: Any) -> None:
    """Does that for a tensor's memory and its own library's current stream. Anything not on a GPU is passed over."""
    if getattr(tensor, "is_cuda", False):
        tensor.record_stream(sys.modules["torch"].cuda.current_stream(tensor.device))  # PyTorch's own form of `keep`
    elif (cupy := sys.modules.get("cupy")) and isinstance(tensor, cupy.ndarray):
        device = tensor.device.id
        keep(tensor.data, after=tensor, device=device, stream=_cuda().get_current_stream(device))


def _drop(dropped: _Dropped) -> None:
    _dropped.append(dropped)
    release_finished()


def release_finished() -> None:
    """Gives back the dropped memory of the current GPU that no stream needs any longer."""
    if not _dropped:
        return
    # After an error on the GPU, or in a forked child, every query fails. The program's next call will say so.
    with suppress(_cuda().runtime.CUDARuntimeError, IndexError):
        if _is_capturing():  # A query would spoil the graph.
            return
        device = _cuda().runtime.getDevice()
        for _ in range(len(_dropped)):
            dropped = _dropped.popleft()  # Another thread may have taken the last, hence the IndexError.
            if dropped.device != device or not _is_finished(dropped):
                _dropped.append(dropped)


def _is_capturing() -> bool:
    torch = sys.modules.get("torch")
    in_torch = torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(in_torch or _cuda().get_current_stream().is_capturing())


def _is_finished(dropped: _Dropped) -> bool:
    if dropped.event:
        return has_happened(dropped.event)
    if dropped.stream.is_capturing():
        return False
    if is_idle(dropped.stream.ptr):
        return True
    dropped.event = event_on(dropped.stream)
    return False
