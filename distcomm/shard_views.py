"""`shard(copy=False)`: a rank's slice of each tensor, as a view of it."""

from typing import Any

import numpy as np

from distcomm import _native
from distcomm.errors import located
from distcomm.plan import arguments as check
from distcomm.plan.cuts import cut
from distcomm.tensors.ragged import Ragged
from distcomm.tensors.trees import Tree, leaves, map_leaves, read_views


def shard_views(x: Tree, rank: int, size: int, axis: Any, sizes: Any, dtype: Any, out: Tree) -> Tree:
    try:
        if out is not None:
            raise ValueError("out is given, so the shards would be copied, but copy is False")
        return _slices(x, rank, size, axis, sizes, dtype)
    except (ValueError, TypeError) as error:
        raise located(error, f"shard on rank {rank}") from None


def _slices(x: Tree, rank: int, size: int, axis: Any, sizes: Any, dtype: Any) -> Tree:
    axis, dtype = check.optional_integer("axis", axis), check.float_dtype(dtype)
    sizes = None if sizes is None else check.integers("sizes", sizes)
    tensors = _native.Tensors(None, x, None)
    views = iter(leaves(read_views(tensors, x, None)[0]))

    def slice_of(leaf: Any) -> Any:
        view = next(views)
        parts = cut(view, axis, size, sizes)
        if check.result_dtype(view, dtype) is not view.dtype:
            raise ValueError(f"{view.name} is {view.dtype}, so dtype={dtype} needs a copy, but copy is False")
        # A lazily conjugated or negated tensor was read as a dense copy, which has other strides.
        lazy = view.library == "torch" and not isinstance(leaf, Ragged) and tensors.array(view.slot) is not leaf
        flat = leaf.is_contiguous() if lazy else view.flat_stride() is not None
        if view.library == "number" or (parts.axis is None and not flat):
            raise ValueError(f"{view.name} ({view}, strides {view.strides}) has no flat view, but copy is False")
        if isinstance(leaf, Ragged):
            return leaf[parts.sequences[rank] : parts.sequences[rank + 1]]
        array = leaf if view.library == "torch" else tensors.array(view.slot)
        array = np.asarray(array) if view.library == "numpy" else array  # np.matrix cannot be flat
        window = slice(parts.bounds[rank], parts.bounds[rank + 1])
        return array.reshape(-1)[window] if parts.axis is None else array[(slice(None),) * parts.axis + (window,)]

    return map_leaves(slice_of, x)
