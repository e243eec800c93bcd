"""Trees of views as JSON, so that ranks can tell each other what they hold without pickles."""

import ast
import base64
from collections import namedtuple
from functools import lru_cache
from typing import Any

import numpy as np

from distcomm.dtypes import DTYPES
from distcomm.tensors.trees import Tree, fields_of
from distcomm.tensors.view import HOST, Path, View, format_path


def _plain(key: Any) -> Any:
    if isinstance(key, np.generic):
        key = key.item()
    if key is None or isinstance(key, bool):
        return key
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    if isinstance(key, str):
        return str.__str__(key)  # an enum's value, not its name
    if isinstance(key, bytes):
        return bytes(key)
    if isinstance(key, int):
        return int(key)
    if isinstance(key, float) and np.isfinite(key):
        return float(key)
    raise TypeError(f"the key {key!r} cannot travel; keys are strings, finite numbers, bytes, None and tuples of them")


def key_text(key: Any) -> str:
    """The same text for equal keys on every rank."""
    return repr(key if type(key) is str else _plain(key))


def encode(tree: Tree, path: Path = ("x",)) -> Any:
    if isinstance(tree, View):
        leaf = [tree.dtype.name, tree.shape, tree.library, tree.device != HOST]
        return leaf if tree.offsets is None else [*leaf, base64.b64encode(tree.offsets.tobytes()).decode()]
    if isinstance(tree, dict):
        try:
            keys = list(map(key_text, tree))
        except TypeError as error:
            raise TypeError(f"{format_path(path)}: {error}") from None
        return {"dict": dict(zip(keys, (encode(child, (*path, key)) for key, child in tree.items()), strict=True))}
    if tree is None:
        return None
    kind = "list" if isinstance(tree, list) else " ".join(["tuple", *(fields_of(tree) or ())])
    return {kind: [encode(child, (*path, at)) for at, child in enumerate(tree)]}


def decode(encoded: Any, device: int, path: Path = ("x",)) -> Tree:
    """Tensors that the other rank has on a GPU are put on `device`."""
    if isinstance(encoded, list):
        name, shape, library, on_gpu, *ragged = encoded
        offsets = np.frombuffer(base64.b64decode(ragged[0]), np.int64) if ragged else None
        return View(DTYPES[name], tuple(shape), library, device if on_gpu else HOST, path, offsets)
    if encoded is None:
        return None
    ((kind, children),) = encoded.items()
    if kind == "dict":
        items = ((ast.literal_eval(text), child) for text, child in children.items())
        return {key: decode(child, device, (*path, key)) for key, child in items}
    decoded = [decode(child, device, (*path, at)) for at, child in enumerate(children)]
    return decoded if kind == "list" else tuple(decoded) if kind == "tuple" else _named_tuple(kind)(*decoded)


@lru_cache
def _named_tuple(kind: str) -> Any:
    return namedtuple("Received", kind.split()[1:], rename=True)
