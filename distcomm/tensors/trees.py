"""Walks over trees: tensors or None, in lists, tuples and dicts."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from distcomm import _native
from distcomm.errors import located
from distcomm.tensors.libraries import adapt, is_number, view_of
from distcomm.tensors.ragged import Ragged
from distcomm.tensors.view import Path, format_path

Tree = Any
MAX_DEPTH = 64

_native.know_basics(np.ndarray, np.generic, Ragged, adapt, MAX_DEPTH)


def rebuild(like: Any, children: Iterable[Any]) -> Any:
    """A container with the keys of `like`, and of its type if that can be made from its items alone."""
    kind = type(like)
    base = dict if isinstance(like, dict) else list if isinstance(like, list) else tuple
    plain: Any = dict(zip(like, children, strict=True)) if base is dict else base(children)
    if kind is base:
        return plain
    with suppress(Exception):  # a subclass's constructor may take anything
        arguments = [like.default_factory] if isinstance(like, defaultdict) else []
        made = kind(*plain) if fields_of(like) else kind(*arguments, plain)
        if _identities(made) == _identities(plain):
            return made
    return plain


def _identities(container: Any) -> list[Any]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(child)) for key, child in items]


def map_leaves(change: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, list | tuple | dict):
        children = tree.values() if isinstance(tree, dict) else tree
        return rebuild(tree, [map_leaves(change, child) for child in children])
    return None if tree is None else change(tree)


def with_leaves(like: Tree, new: list[Any], flat: bool) -> Tree:
    """`like` with these leaves, in order. If it is `flat`, a container of nothing but leaves, they need no walk."""
    if flat:
        return rebuild(like, new)
    remaining = iter(new)
    return map_leaves(lambda _: next(remaining), like)


def snapshot(tree: Tree) -> Tree:
    """The same tensors, safe from later changes to the caller's lists and dicts."""
    return map_leaves(lambda leaf: leaf, tree)


def fields_of(node: Tree) -> tuple[str, ...] | None:
    """Those of a named tuple."""
    return getattr(node, "_fields", None) if isinstance(node, tuple) else None


def leaves(tree: Tree) -> list[Any]:
    if isinstance(tree, list | tuple | dict):
        return [leaf for child in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(child)]
    return [] if tree is None else [tree]


def outline(node: Tree) -> str:
    """A node of a tree of views, in a few words."""
    if isinstance(node, list | tuple | dict):
        kind = "dict" if isinstance(node, dict) else "list" if isinstance(node, list) else "tuple"
        return f"a {kind} of {', '.join(fields) if (fields := fields_of(node)) else len(node)}"
    return str(node)


def read_views(tensors: _native.Tensors, inputs: Tree, outputs: Tree) -> tuple[Tree, Tree]:
    """The trees that `tensors` was read from, with a view for each leaf. Reports what the reading stopped at."""
    arrays = enumerate(tensors.arrays())

    def walk(node: Tree, path: Path) -> Tree:
        if node is None:
            return None
        if isinstance(node, list | tuple | dict):
            if len(path) > MAX_DEPTH:
                raise ValueError(f"{format_path(path[:4])}... is nested over {MAX_DEPTH} deep, or contains itself")
            children = node.items() if isinstance(node, dict) else enumerate(node)
            return rebuild(node, [walk(child, (*path, key)) for key, child in children])
        slot, array = next(arrays, (0, None))
        try:
            if array is None:
                raise tensors.failure or ValueError("an argument is nested too deep, or contains itself")
            view = view_of(array, path, slot)
            if path[0] == "out" and isinstance(array, np.ndarray) and not array.flags.writeable:
                raise ValueError("it is read-only, but must be writable")
            if isinstance(node, Ragged):
                view.offsets = node.offsets
                if view.shape[:1] != (node.offsets[-1],):
                    raise ValueError(f"its offsets end at {node.offsets[-1]}, but its values have shape {view.shape}")
        except (ValueError, TypeError, BufferError, RuntimeError) as error:
            cause = error if isinstance(error, ValueError) else TypeError(error)
            raise located(cause, format_path(path)) from None
        if is_number(node):
            view.library = "number"
        return view

    views = walk(inputs, ("x",)), walk(outputs, ("out",))
    if not tensors.complete:
        raise tensors.failure or ValueError("an argument is nested too deep, or contains itself")
    return views
