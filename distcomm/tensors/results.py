"""Where a call's results go: into the caller's `out`, or into new arrays."""

import os
from typing import Any

from distcomm import _native
from distcomm.tensors.libraries import allocator, mark_written
from distcomm.tensors.ragged import Ragged, trusted_ragged
from distcomm.tensors.trees import Tree, leaves, outline, with_leaves
from distcomm.tensors.view import HOST, Path, View, format_path

HOST_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class NewResults:
    """Places the results in new arrays, which take the slots from `first_slot` on. An exchange may write them."""

    def __init__(self, result: Tree, first_slot: int, exchanged: bool = False) -> None:
        self._tree, self._exchanged = result, exchanged
        self.views: list[View] = leaves(result)
        for slot, view in enumerate(self.views, first_slot):
            view.place(slot)
        self._nbytes = sum(view.nbytes for view in self.views)
        on_host = [view.nbytes if view.device == HOST else 0 for view in self.views]
        # Linux would grant each array, and kill the process once they are written.
        if sum(on_host) > HOST_MEMORY:
            raise MemoryError(
                f"the result of {self._nbytes:,} bytes is too large to allocate: the host has less memory"
            )
        self._allocators = [allocator(view) for view in self.views]
        maps = sum(on_host) >= _native.NEW_PAGES_FROM
        self._to_map = [at for at, nbytes in enumerate(on_host) if maps and nbytes]
        self.plain = all(view.offsets is None and view.library != "number" for view in self.views)
        children = (
            result.values() if isinstance(result, dict) else result if isinstance(result, list | tuple) else [None]
        )
        self._flat = all(isinstance(child, View) for child in children)

    def allocate(self) -> list[Any]:
        try:
            arrays = [allocate() for allocate in self._allocators]
        except (MemoryError, RuntimeError) as error:  # PyTorch raises the latter
            raise MemoryError(f"the result of {self._nbytes:,} bytes is too large to allocate: {error}") from None
        if self._to_map:
            _native.Tensors(None, None, [arrays[at] for at in self._to_map]).map_pages(self._exchanged)
        return arrays

    def finish(self, tensors: _native.Tensors, arrays: list[Any]) -> Tree:
        results = arrays if self.plain else list(map(_wrap, self.views, arrays))
        return results[0] if isinstance(self._tree, View) else with_leaves(self._tree, results, self._flat)


def _wrap(view: View, array: Any) -> Any:
    if view.offsets is not None:
        return trusted_ragged(array, view.offsets)
    return array.item() if view.library == "number" and not view.shape else array


class GivenResults:
    """Places the results in the caller's `out`, if they fit it."""

    def __init__(self, result: Tree, out: Tree) -> None:
        self.views: list[View] = leaves(out)
        self._offsets: dict[int, Any] = {}
        self._fit(result, out, ("out",))
        self._torch_slots = [view.slot for view in self.views if view.library == "torch"]
        self.plain = not (self._offsets or self._torch_slots)

    def _fit(self, result: Tree, out: Tree, path: Path) -> None:
        if isinstance(result, View) and isinstance(out, View):
            _check_fit(result, out)
            result.place_in(out)
            if result.offsets is not None:
                self._offsets[out.slot] = result.offsets
        elif isinstance(result, dict) and isinstance(out, dict):
            for key in result.keys() ^ out.keys():
                found = "has the key {!r}, which the result lacks" if key in out else "lacks the result's key {!r}"
                raise ValueError(f"{format_path(path)} {found.format(key)}")
            for key, child in result.items():
                self._fit(child, out[key], (*path, key))
        elif isinstance(result, list | tuple) and isinstance(out, list | tuple) and len(result) == len(out):
            for at, child in enumerate(result):
                self._fit(child, out[at], (*path, at))
        elif result is not None or out is not None:
            raise ValueError(f"{format_path(path)} is {outline(out)}, but the result there is {outline(result)}")

    def finish(self, tensors: _native.Tensors, out: Tree) -> Tree:
        if self._torch_slots:
            mark_written([tensors.array(slot) for slot in self._torch_slots])
        if self._offsets:
            for view, leaf in zip(self.views, leaves(out), strict=True):
                if isinstance(leaf, Ragged):
                    leaf._hold(leaf.values, self._offsets[view.slot])
        return out


def _check_fit(result: View, out: View) -> None:
    if out.dtype is not result.dtype or out.device != result.device:
        rule = "out never implies a cast" if out.dtype is not result.dtype else "out must be on the result's device"
        raise TypeError(f"{out.name} is {out}, but the result is {result}; {rule}")
    sequences = [None if view.offsets is None else len(view.offsets) for view in (result, out)]
    if sequences[0] != sequences[1] or (out.numel != result.numel if result.any_shape else out.shape != result.shape):
        rule = "the numbers of elements must match" if result.any_shape else "the shapes must match"
        raise ValueError(f"{out.name} is {out}, but the result is {result}; {rule}")
