"""Walks over trees: tensors or None, in lists, tuples, dicts and other containers."""

import operator
from collections import defaultdict, namedtuple
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import distcomm._native as _native
from distcomm.errors import located, raised_by_handler
from distcomm.tensors.containers import Children, Held, opened
from distcomm.tensors.ragged import Ragged
from distcomm.tensors.view import format_path

Tree = Any
MAX_DEPTH = 64


def rebuild(kind: type, default_factory: Any, plain: Any) -> Any:
    """A plain list, tuple or dict as the subclass `kind`, if that can be made from its items alone."""
    try:
        arguments = [default_factory] if issubclass(kind, defaultdict) else []
        made = kind(*plain) if isinstance(plain, tuple) and hasattr(kind, "_fields") else kind(*arguments, plain)
        return made if _identities(made) == _identities(plain) else plain
    except Exception as error:  # A subclass's constructor may take anything.
        if raised_by_handler(error):
            raise
        return plain


def _identities(container: Any) -> object:
    if isinstance(container, dict):
        return list(container), list(map(id, container.values()))
    return list(map(id, container))


@lru_cache
def received_tuple(fields: str) -> type:
    """It stands in for another rank's named tuple."""
    return namedtuple("Received", fields.split(), rename=True)


def _map(change: Callable[[Any], Any], close: Callable[[Any, Children], Any], tree: Tree) -> Tree:
    """`close` gets an opened container's `rebuild`, and its new children."""
    if hasattr(tree, "__dlpack__"):  # Most nodes are tensors.
        return change(tree)
    if isinstance(tree, dict):
        plain: Any = {key: _map(change, close, child) for key, child in tree.items()}
    elif isinstance(tree, list | tuple):
        plain = (list if isinstance(tree, list) else tuple)(_map(change, close, child) for child in tree)
    elif tree is None:
        return None
    elif container := opened(tree):
        return close(container.rebuild, _map(change, close, container.children))
    else:
        return change(tree)
    return plain if type(plain) is type(tree) else rebuild(type(tree), getattr(tree, "default_factory", None), plain)


def map_leaves(change: Callable[[Any], Any], tree: Tree) -> Tree:
    return _map(change, operator.call, tree)


def snapshot(tree: Tree) -> Tree:
    """The same tensors, safe from later changes to the caller's containers."""
    return _map(lambda leaf: leaf, Held, tree)


def kept_open(tree: Tree) -> Tree:
    """A snapshot whose results are snapshots too, so that no container's own code sees them before `closed`."""
    return _map(lambda leaf: leaf, lambda rebuild, children: Held(partial(Held, rebuild), children), tree)


def closed(tree: Tree) -> Tree:
    return map_leaves(lambda leaf: leaf, tree)


def leaves(tree: Tree) -> list[Any]:
    if hasattr(tree, "__dlpack__"):
        return [tree]
    if isinstance(tree, list | tuple | dict):
        return [leaf for child in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(child)]
    if tree is None:
        return []
    return leaves(container.children) if (container := opened(tree)) else [tree]


def tensors_of(tree: Tree) -> list[Any]:
    """The leaves, with its values in the place of each Ragged. They are in the order of a reading's slots."""
    return [leaf.values if isinstance(leaf, Ragged) else leaf for leaf in leaves(tree)]


def children(tree: Tree) -> Children | None:
    """They are by key or by index. A tensor and None have none."""
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if tree is None or isinstance(tree, dict):
        return tree
    return container.children if (container := opened(tree)) else None


def check_read(tensors: _native.Tensors) -> None:
    """Raises whatever the reading of a call's trees stopped at, with the path that leads there."""
    error = tensors.failure
    if error is None:
        return
    path = tensors.failure_path  # It is empty if the error is about no tensor.
    if not (path and isinstance(error, ValueError | TypeError | BufferError | RuntimeError)) or raised_by_handler(
        error
    ):
        raise error
    place = format_path(path) if len(path) <= MAX_DEPTH else f"{format_path(path[:4])}..."
    raise located(error if isinstance(error, ValueError) else TypeError(error), place) from None
