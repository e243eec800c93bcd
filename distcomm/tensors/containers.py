"""Containers that are no list, tuple or dict. Each is opened as a dict of its children, and can be made anew."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from functools import partial
from typing import Any, NamedTuple

from distcomm.errors import raised_by_handler

Children = dict[Any, Any]


class Opened(NamedTuple):
    children: Children
    rebuild: Callable[[Children], Any]  # It gives a like container with other children, under the same keys.


class Held:
    """Stands in for a container whose children have been taken out, so that none of its own code runs again."""

    def __init__(self, rebuild: Callable[[Children], Any], children: Children) -> None:
        self.opened = Opened(children, rebuild)


def opened(value: Any) -> Opened | None:
    """None for anything else. A registry comes before a dataclass's fields, since it knows which are static."""
    if hasattr(value, "__dlpack__") or isinstance(value, type):
        return None
    if isinstance(value, Held):
        return value.opened
    if isinstance(value, Mapping):
        return Opened(dict(value.items()), partial(_mapping, type(value)))
    return _registered_with_torch(value) or _registered_with_jax(value) or _dataclass(value)


def is_instance(value: object, module: str, name: str) -> bool:
    """It imports nothing: a program that has not imported the module has no such value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def not_a_tree(value: object) -> TypeError:
    kind = type(value).__name__
    if is_instance(value, "torch.nn", "Module"):
        return TypeError(f"a {kind} is a module; pass its `state_dict()`, or `dict(module.named_parameters())`")
    if is_instance(value, "flax.linen", "Module"):
        return TypeError(f"a {kind} is a module; pass the variables that its `init` gives")
    if isinstance(value, Iterator | MappingView):
        return TypeError(f"a {kind} cannot be rebuilt around the results; pass `list(...)` or `dict(...)` of it")
    return TypeError(f"a {kind} is neither a tensor, nor None, nor a list, tuple, mapping, dataclass or pytree of them")


def _mapping(kind: Any, children: Children) -> Any:
    try:
        made = kind(children)
        return made if list(made) == list(children) else children
    except Exception as error:  # Its constructor may take anything.
        if raised_by_handler(error):
            raise
        return children


def _dataclass(value: Any) -> Opened | None:
    if not dataclasses.is_dataclass(value) or is_instance(value, "flax.linen", "Module"):
        return None

    def rebuild(children: Children) -> Any:
        made = copy.copy(value)  # The constructor might convert or refuse the results, and lacks some fields.
        for name, child in children.items():
            object.__setattr__(made, name, child)
        return made

    return Opened({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, rebuild)


def _registered_with_torch(value: Any) -> Opened | None:
    node = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {}).get(type(value))
    if node is None:
        return None
    children, context = node.flatten_fn(value)  # For a dataclass, the context that comes with keys is of no use.
    keyed = node.flatten_with_keys_fn(value)[0] if node.flatten_with_keys_fn else [(None, each) for each in children]
    return _keyed(keyed, lambda others: node.unflatten_fn(others, context))


def _registered_with_jax(value: Any) -> Opened | None:
    trees = sys.modules.get("jax.tree_util")
    if not trees or trees.default_registry.flatten_one_level(value) is None:
        return None
    keyed, structure = trees.tree_flatten_with_path(value, is_leaf=lambda node: node is not value)
    return _keyed([(path[0], child) for path, child in keyed], structure.unflatten)


def _keyed(keyed: Sequence[tuple[Any, Any]], unflatten: Callable[[list[Any]], Any]) -> Opened:
    """Both libraries' path entries have a `name` or a `key`, unless the child is known by its position."""
    children = {getattr(entry, "name", getattr(entry, "key", at)): child for at, (entry, child) in enumerate(keyed)}
    if len(children) != len(keyed):
        raise TypeError("two children of this pytree have the same key")
    keys = list(children)
    return Opened(children, lambda others: unflatten([others[key] for key in keys]))
