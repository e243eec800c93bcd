"""Keeps GPU memory from being reused while a stream still needs it.

CuPy's and PyTorch's allocators reuse a dropped block at once, for new work on the stream that it was allocated on. That
is safe only if no other stream has work queued on it. Whoever puts memory to use on another stream must say so here.
"""

import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from distcomm.tensors import driver


class _Dropped(NamedTuple):
    memory: object
    nbytes: int
    device: int
    stream: Any


@dataclass
class Held:
    key: object
    memory: object
    nbytes: int
    event: Any


class _Holds:
    """What one GPU's streams are still using, oldest first."""

    def __init__(self) -> None:
        self.by_key: dict[object, Held] = {}
        self.nbytes = 0
        # The host can run far ahead, and would otherwise fill the GPU with tensors that the program has dropped.
        self.limit = _cuda().runtime.memGetInfo()[1] // 8

    def add(self, held: Held) -> None:
        with _lock:
            if earlier := self.by_key.get(held.key):
                self.remove(earlier)
            self.by_key[held.key] = held
            self.nbytes += held.nbytes

    def remove(self, held: Held) -> None:
        with _lock:
            if self.by_key.get(held.key) is held:
                del self.by_key[held.key]
                self.nbytes -= held.nbytes

    def release_finished(self) -> None:
        with _lock:
            while self.by_key and has_happened((oldest := next(iter(self.by_key.values()))).event):
                self.remove(oldest)

    def make_room(self, newest: Held) -> None:
        while self.nbytes - newest.nbytes > self.limit:
            with _lock:
                oldest = next(iter(self.by_key.values()), newest)
            oldest.event.synchronize()
            self.remove(oldest)


_dropped: deque[_Dropped] = deque()
_holds: dict[int, _Holds] = {}
_lock = threading.RLock()


def _cuda() -> Any:
    return sys.modules["cupy"].cuda


def is_idle(stream: int) -> bool:
    return driver.is_ready("cuStreamQuery", stream)


def has_happened(event: Any) -> bool:
    return driver.is_ready("cuEventQuery", event.ptr)


def event_on(stream: Any) -> Any:
    return stream.record(_cuda().Event(disable_timing=True))


def keep(memory: object, *, after: object, device: int, stream: Any, nbytes: int = 0) -> None:
    """Keeps `memory` until the object `after` is dropped, and `stream` has done all that it had queued by then."""
    weakref.finalize(after, _drop, _Dropped(memory, nbytes, device, stream)).atexit = False


def hold(addresses: bytes, memory: object, nbytes: int, stream: Any) -> Held:
    """Keeps `memory` until a stream of the current GPU has done what it has queued. The same tensors count once."""
    holds = _holds_on(_cuda().runtime.getDevice())
    holds.add(held := Held((addresses, stream.ptr), memory, nbytes, event_on(stream)))
    holds.make_room(held)
    return held


def _holds_on(device: int) -> _Holds:
    return _holds.get(device) or _holds.setdefault(device, _Holds())


def let_go(held: Held) -> None:
    """Ends a hold early, since every stream that could reuse the memory has been made to wait."""
    for holds in list(_holds.values()):
        holds.remove(held)


def used_on_current_stream(tensor: Any) -> None:
    """Does that for a tensor's memory and its own library's current stream. Anything not on a GPU is passed over."""
    if getattr(tensor, "is_cuda", False):
        tensor.record_stream(sys.modules["torch"].cuda.current_stream(tensor.device))  # PyTorch's own form of `keep`
    elif (cupy := sys.modules.get("cupy")) and isinstance(tensor, cupy.ndarray):
        device = tensor.device.id
        keep(tensor.data, after=tensor, device=device, stream=_cuda().get_current_stream(device), nbytes=tensor.nbytes)


def _drop(dropped: _Dropped) -> None:
    _dropped.append(dropped)
    release_finished()


def release_finished() -> None:
    """Gives back the dropped memory of the current GPU that no stream needs any longer."""
    if not (_dropped or _holds):
        return
    # After an error on the GPU, or in a forked child, every query fails. The program's next call will say so.
    with suppress(RuntimeError, IndexError):
        device = _cuda().runtime.getDevice()
        holds = _holds.get(device)
        if not (_dropped or (holds and holds.by_key)) or _is_capturing():  # A query would spoil the graph.
            return
        for _ in range(len(_dropped)):
            dropped = _dropped.popleft()  # Another thread may have taken the last, hence the IndexError.
            if dropped.device != device or dropped.stream.is_capturing():
                _dropped.append(dropped)
            elif not is_idle(dropped.stream.ptr):
                _holds_on(device).add(Held(object(), dropped.memory, dropped.nbytes, event_on(dropped.stream)))
        if holds:
            holds.release_finished()


def _is_capturing() -> bool:
    torch = sys.modules.get("torch")
    in_torch = torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(in_torch or _cuda().get_current_stream().is_capturing())
