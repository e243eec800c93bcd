"""`shard(copy=False)`: a rank's slice of each tensor, as a view of it."""

from typing import Any

import numpy as np

from distcomm.errors import located
from distcomm.plan.arguments import float_dtype
from distcomm.runtime import local
from distcomm.tensors.libraries import without_grad
from distcomm.tensors.ragged import Ragged
from distcomm.tensors.trees import Tree, map_leaves
from distcomm.tensors.view import Library


def shard_views(x: Tree, rank: int, size: int, axis: Any, sizes: Any, dtype: Any, out: Tree) -> Tree:
    try:
        if out is not None:
            raise ValueError("out is given, so the shards would be copied, but copy is False")
        return _slices(x, rank, size, axis, sizes, dtype)
    except (ValueError, TypeError) as error:
        raise located(error, f"shard on rank {rank}") from None


def _slices(x: Tree, rank: int, size: int, axis: Any, sizes: Any, dtype: Any) -> Tree:
    with without_grad():  # Autograd follows views by itself.
        call = local.recipes.read((("shard", rank, size, axis, sizes, dtype),), x, None)
    if isinstance(call.recipe, Exception):
        raise call.recipe
    tensors, cast = call.tensors, float_dtype(dtype)
    found = zip(tensors.views(), tensors.slices(call.recipe), strict=True)

    def slice_of(leaf: Any) -> Any:
        view, (cut_axis, begin, end, is_flat) = next(found)
        if cast and view.dtype.kind == "float" and cast is not view.dtype:
            raise ValueError(f"{view.name} is {view.dtype}, so dtype={cast} needs a copy, but copy is False")
        if isinstance(leaf, Ragged):
            return leaf[begin:end]
        array = tensors.array(view.slot)
        # A lazily conjugated or negated tensor was read as a dense copy, which has other strides.
        if view.library == Library.TORCH and array is not leaf:
            array, is_flat = leaf, leaf.is_contiguous()
        if view.library == Library.NUMBER or (cut_axis is None and not is_flat):
            raise ValueError(f"{view.name} ({view}, strides {view.strides}) has no flat view, but copy is False")
        if view.library == Library.NUMPY:
            array = np.asarray(array)  # An np.matrix cannot be flat.
        if cut_axis is None:
            return array.reshape(-1)[begin:end]
        return array[(slice(None),) * cut_axis + (slice(begin, end),)]

    return map_leaves(slice_of, x)
