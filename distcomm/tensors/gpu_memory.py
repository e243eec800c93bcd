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
from functools import cache
from typing import Any, NamedTuple

import distcomm._native as _native
from distcomm.tensors.driver import LEGACY_STREAM, cuda, has_happened, is_idle, record, relaxed, started_torch_cuda
from distcomm.tensors.view import HOST


class _Dropped(NamedTuple):
    memory: object
    nbytes: int
    device: int
    stream: Any


@dataclass(slots=True)
class Held:
    key: object
    memory: Any
    nbytes: int
    event: Any


class _Holds:
    """What one GPU's streams are still using, oldest first."""

    def __init__(self) -> None:
        self.by_key: dict[object, Held] = {}
        self.nbytes = 0
        # The host can run far ahead, and would otherwise fill the GPU with tensors that the program has dropped.
        self.limit = cuda().runtime.memGetInfo()[1] // 8

    def add(self, key: object, memory: object, nbytes: int, stream: int) -> Held:
        """A hold takes the place of an earlier one with its key, and reuses that one's event."""
        earlier = self.by_key.get(key)
        held = Held(key, memory, nbytes, record(stream, earlier and earlier.event))
        with _lock:
            replaced = self.by_key.pop(key, None)
            self.by_key[key] = held
            self.nbytes += nbytes - (replaced.nbytes if replaced else 0)
        return held

    def remove(self, held: Held) -> None:
        with _lock:
            if self.by_key.get(held.key) is held:
                del self.by_key[held.key]
                self.nbytes -= held.nbytes

    def _oldest(self) -> Held | None:
        with _lock:
            for held in self.by_key.values():  # With `next`, a collection could remove one after `iter`.
                return held
        return None

    def release_finished(self) -> None:
        with relaxed():  # Another stream or thread may be capturing a graph.
            while (oldest := self._oldest()) and has_happened(oldest.event):
                self.remove(oldest)

    def make_room(self, spared_bytes: int) -> None:
        while self.nbytes - spared_bytes > self.limit and (oldest := self._oldest()):
            with relaxed():
                oldest.event.synchronize()
            self.remove(oldest)


_dropped: deque[_Dropped] = deque()
_holds: dict[int, _Holds] = {}
_lock = threading.RLock()


def keep(memory: object, *, after: object, device: int, stream: Any, nbytes: int = 0) -> None:
    """Keeps `memory` until the object `after` is dropped, and `stream` has done all that it had queued by then."""
    weakref.finalize(after, _drop, _Dropped(memory, nbytes, device, stream)).atexit = False


def hold(place: bytes, memory: object, nbytes: int, stream: int) -> Held:
    """Keeps `memory` until a stream of the current GPU has done what it has queued. Each `place` counts once."""
    holds = _holds_on(cuda().runtime.getDevice())
    held = holds.add((place, stream), memory, nbytes, stream)
    if len(holds.by_key) > 1:
        holds.release_finished()
        holds.make_room(spared_bytes=nbytes)
    return held


def guard(tensors: _native.Tensors, nbytes: int, stream: int) -> bool:
    """Lets the caller drop the tensors of a call that has been queued on its own stream. Gives whether any are held.

    They may have been allocated for any other, and no library says which. Holding them delays their reuse, so PyTorch's
    allocator is told instead, which does nothing for the stream's own tensors. But it goes on using the handle of a
    stream that it has been told of, and only the default one is never destroyed.
    """
    device = tensors.torch_device
    if device == HOST or _native.torch_stream(device) > LEGACY_STREAM:
        memory = tensors.gpu_memory()
    else:
        with sys.modules["torch"]._C._DisableTorchDispatch():  # A dispatch mode cannot pass a stream on.
            memory = tensors.gpu_memory(record_on=_default_stream(device))
    if memory:
        hold(tensors.placement, memory, nbytes, stream)
    return bool(memory)


@cache
def _default_stream(device: int) -> Any:
    return sys.modules["torch"].cuda.default_stream(device)


def _holds_on(device: int) -> _Holds:
    if not _holds:
        _native.before_full_collections(_reclaim)
    return _holds.get(device) or _holds.setdefault(device, _Holds())


def _reclaim() -> None:
    """The program may make no further call. But CuPy collects garbage before it says that it is out of memory."""
    with suppress(RuntimeError):
        if holds := _holds.get(cuda().runtime.getDevice()):
            holds.release_finished()
            holds.make_room(spared_bytes=0)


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
        keep(tensor.data, after=tensor, device=device, stream=cuda().get_current_stream(device), nbytes=tensor.nbytes)


def _drop(dropped: _Dropped) -> None:
    _dropped.append(dropped)
    release_finished()


def release_finished() -> None:
    """Gives back the dropped memory of the current GPU that no stream needs any longer."""
    if not (_dropped or _holds):
        return
    # After an error on the GPU, or in a forked child, every query fails. The program's next call will say so.
    with suppress(RuntimeError, IndexError):
        device = cuda().runtime.getDevice()
        holds = _holds.get(device)
        if not (_dropped or (holds and holds.by_key)) or _is_capturing():  # A query would spoil the graph.
            return
        for _ in range(len(_dropped)):
            dropped = _dropped.popleft()  # Another thread may have taken the last, hence the IndexError.
            if dropped.device != device or dropped.stream.is_capturing():
                _dropped.append(dropped)
            elif not is_idle(dropped.stream.ptr):
                _holds_on(device).add(object(), dropped.memory, dropped.nbytes, dropped.stream.ptr)
        if holds:
            holds.release_finished()


def _is_capturing() -> bool:
    torch = started_torch_cuda()
    return bool((torch and torch.is_current_stream_capturing()) or cuda().get_current_stream().is_capturing())
