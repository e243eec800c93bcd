"""PyTorch's DTensors, as plain tensors and their layouts."""

import sys
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any

from distcomm.errors import located
from distcomm.tensors.containers import is_instance
from distcomm.tensors.layout import COPY, Layout
from distcomm.tensors.trees import Tree, children, leaves, map_leaves
from distcomm.tensors.view import Path, format_path


def _is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def has_dtensors(tree: Tree) -> bool:
    return "torch.distributed.tensor" in sys.modules and any(map(_is_dtensor, leaves(tree)))


def local_pieces(tree: Tree) -> Tree:
    """A rank outside a DTensor's mesh has no piece of it."""

    def piece(leaf: Any) -> Any:
        if not _is_dtensor(leaf):
            return leaf
        if leaf.device_mesh.get_coordinate() is None:
            return None
        local = leaf.to_local()
        return local.wait() if hasattr(local, "wait") else local  # A redistribution may still be under way.

    return map_leaves(piece, tree)


def layouts_of(tree: Tree, path: Path, members: tuple[int, ...]) -> Iterator[tuple[Path, Layout]]:
    """Those of the tree's DTensors. `members` are the group's, by their ranks in the whole job."""
    if _is_dtensor(tree):
        try:
            yield path, _layout(tree.device_mesh, tree.placements, tree.shape, members)
        except ValueError as error:
            raise located(error, format_path(path)) from None
    else:
        for key, child in (children(tree) or {}).items():
            yield from layouts_of(child, (*path, key), members)


@lru_cache(maxsize=1024)
def _layout(mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...], members: tuple[int, ...]) -> Layout:
    cuts: list[int | str] = []
    for placement in placements:
        if placement.is_partial():
            raise ValueError(f"a DTensor has the placement {placement!r}, so it holds no pieces; redistribute it first")
        cuts.append(COPY if placement.is_replicate() else placement.dim % len(shape))
    # FSDP2 cuts what tensor parallelism has cut already, though its dimension of the mesh comes first.
    strided = [at for at, placement in enumerate(placements) if hasattr(placement, "split_factor")]
    for at in strided:
        if placements[at].split_factor != prod(
            mesh.shape[on] for on in range(at + 1, len(cuts)) if cuts[on] == cuts[at]
        ):
            raise ValueError(f"a DTensor has the placements {placements}, so its pieces are not boxes")
    order = [at for at in range(len(cuts)) if at not in strided] + strided[::-1]
    grid, places = mesh.mesh.permute(order), {rank: place for place, rank in enumerate(members)}
    if outside := [rank for rank in grid.flatten().tolist() if rank not in places]:
        raise ValueError(f"a DTensor's mesh has rank {outside[0]} of the job, which is not in this group")
    return Layout(*(cuts[at] for at in order), ranks=grid.clone().apply_(places.get), shape=tuple(shape))
