"""Settles outputs that share memory with an input, with each other or with themselves."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import distcomm._native as _native
from distcomm.tensors.libraries import load_cupy
from distcomm.tensors.view import HOST, View

_MAX_WORK = 100_000  # of NumPy's exact test, which can take exponential time


class Tie(NamedTuple):
    """Two outputs that are the same view of the same memory, as tied weights are. Only the first is written there."""

    first: View
    second: View


class Overlap(NamedTuple):
    copied: list[View]  # inputs to copy before anything is written
    ties: list[Tie]


def _phantom(address: int, shape: Sequence[int], strides: Sequence[int], size: int) -> Any:
    """An array that is never read, so that it may stand for GPU memory too."""
    interface = {"version": 3, "data": (address, True), "shape": shape, "strides": strides, "typestr": f"V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(first: Any, second: Any) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MAX_WORK))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _steps(view: View) -> list[tuple[int, int]]:
    return [(extent, stride) for extent, stride in zip(view.shape, view.strides, strict=True) if extent != 1]


def check_distinct_elements(out: View) -> None:
    """Refuses an output in which two elements share memory, as in a broadcast view."""
    steps = sorted((abs(stride), extent) for extent, stride in _steps(out)) if out.nbytes else []
    reach = out.dtype.size
    for axis, (stride, extent) in enumerate(steps):
        if stride < reach:
            # Two elements that meet differ last on some axis, and can be shifted so that one has index 0 on it.
            strides, shape = zip(*steps[: axis + 1], strict=True)
            first = _phantom(1 << 20, (*shape[:-1], 1), strides, out.dtype.size)
            if _share(first, _phantom((1 << 20) + stride, (*shape[:-1], extent - 1), strides, out.dtype.size)):
                raise ValueError(f"{out.name} has strides {out.strides}, so its elements overlap; each needs its own")
        reach += stride * (extent - 1)


def same_view(first: View, second: View, tensors: _native.Tensors) -> bool:
    layouts = [(tensors.address(view.slot), view.dtype, view.swapped, _steps(view)) for view in (first, second)]
    return layouts[0] == layouts[1]


def settle(suspects: list[tuple[int, int]], views: Sequence[View], tensors: _native.Tensors) -> Overlap:
    """Takes pairs of slots whose spans meet. The second of each is an output."""
    phantoms = {
        slot: _phantom(tensors.address(slot), views[slot].shape, views[slot].strides, views[slot].dtype.size)
        for slot in {slot for pair in suspects for slot in pair}
    }
    shared = [(views[a], views[b]) for a, b in sorted(suspects) if _share(phantoms[a], phantoms[b])]
    ties: dict[int, Tie] = {}
    for first, second in shared:
        if first.slot >= tensors.inputs:
            if not same_view(first, second, tensors):
                raise ValueError(f"{first.name} and {second.name} overlap; outputs must be apart, or exactly the same")
            ties.setdefault(second.slot, Tie(first, second))
    copied = {first.slot: first for first, second in shared if first.slot < tensors.inputs and second.slot not in ties}
    return Overlap(list(copied.values()), list(ties.values()))


def bytes_at(address: int, view: View) -> Any:
    """The bytes of a tensor like `view`, as a NumPy or CuPy array with one more axis. It does not own them."""
    shape, strides = zip(*_steps(view), (view.dtype.size, 1), strict=True)
    if view.device == HOST:
        return _phantom(address, shape, strides, 1).view(np.uint8)
    cupy, (begin, end) = load_cupy(), view.span()
    memory = cupy.cuda.UnownedMemory(address + begin, end - begin, None, view.device)
    return cupy.ndarray(shape, np.uint8, cupy.cuda.MemoryPointer(memory, -begin), strides)
