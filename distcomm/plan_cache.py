"""Spares a repeated call its planning."""

import threading
from typing import Generic, NamedTuple, TypeVar

from distcomm import _native

Cached = TypeVar("Cached")
_Key = tuple[bytes, bytes]
_MAX_PLANS = 512
_MAX_CACHED_TENSORS = 300_000


class _Entry(NamedTuple, Generic[Cached]):
    plan: Cached
    weight: int
    identified: list[object]  # the key holds their addresses, which must not be reused


class PlanCache(Generic[Cached]):
    """Keyed by the tensors' signature and a suffix. Drops its oldest entries when it has too many, or they have too
    many tensors.
    """

    def __init__(self, wire: _native.Wire | None = None, new_calls: _native.NewCalls | None = None) -> None:
        self._entries: dict[_Key, _Entry[Cached]] = {}
        self._weight = 0
        self._lock = threading.RLock()
        self.shortcuts = _native.Shortcuts(wire, new_calls)

    def get(self, tensors: _native.Tensors, suffix: bytes) -> Cached | None:
        entry = self._entries.get((tensors.signature, suffix))
        return entry.plan if entry else None

    def put(
        self,
        tensors: _native.Tensors,
        suffix: bytes,
        plan: Cached,
        weight: int,
        shortcut: _native.Shortcut | None = None,
    ) -> None:
        key = tensors.signature, suffix
        with self._lock:
            self._drop(key)
            # A few plans of any size always fit, or the calls of one training step could evict each other.
            while len(self._entries) >= _MAX_PLANS or (self._weight > _MAX_CACHED_TENSORS and len(self._entries) > 8):
                self._drop(next(iter(self._entries)))
            self._entries[key] = _Entry(plan, weight, tensors.identified)
            self._weight += weight
            if not suffix:
                self.shortcuts.put(tensors.signature, shortcut)

    def drop(self, tensors: _native.Tensors, suffix: bytes) -> None:
        with self._lock:
            self._drop((tensors.signature, suffix))

    def _drop(self, key: _Key) -> None:
        signature, suffix = key
        if not suffix:
            self.shortcuts.drop(signature)
        if entry := self._entries.pop(key, None):
            self._weight -= entry.weight

    def clear(self) -> None:
        with self._lock:
            for key in list(self._entries):
                self._drop(key)
