"""Matches the ranks' trees leaf by leaf, and names the first difference."""

from collections.abc import Callable, Sequence
from typing import Any

from distcomm.errors import MismatchError
from distcomm.tensors.description import key_text
from distcomm.tensors.trees import Tree, fields_of, outline, rebuild
from distcomm.tensors.view import HOST, Path, View, format_path


def disagreement(subject: str, first: int, first_has: object, second: int, second_has: object) -> MismatchError:
    return MismatchError(f"ranks disagree on {subject}: rank {first} has {first_has}, rank {second} has {second_has}")


def _subject(path: Path) -> str:
    return format_path(("", *path[1:])) or "the tensor"


def _node_kind(node: Tree) -> object:
    if isinstance(node, View):
        return node.dtype, node.device == HOST, node.offsets is None
    if isinstance(node, dict):
        return dict
    return None if node is None else (isinstance(node, list), len(node), fields_of(node))


def check_shapes(views: Sequence[View | None], agree: Callable[[View, View], bool]) -> None:
    first, expected = next((rank, view) for rank, view in enumerate(views) if view is not None)
    for rank, view in enumerate(views):
        if view is not None and view is not expected and not agree(expected, view):
            raise disagreement(_subject(expected.path), first, expected, rank, view)


def same_shape(first: View, second: View) -> bool:
    return first.shape == second.shape


def match(
    trees: Sequence[Tree],
    own: int,
    visit: Callable[[View, Sequence[Any]], Tree],
    may_be_none: bool = False,
    path: Path = ("x",),
) -> Tree:
    """Calls `visit(one of the views, every rank's view)` at each leaf, in an order that is the same on all ranks.

    The results are put in a tree like rank `own`'s or, where that has None, like the first that has something.
    """
    present = [rank for rank, tree in enumerate(trees) if tree is not None or not may_be_none]
    if not present:
        return None
    first = trees[present[0]]
    kind = _node_kind(first)
    for rank in present:
        if trees[rank] is not first and _node_kind(trees[rank]) != kind:
            subject = _subject(path) if len(path) > 1 or isinstance(first, View) else "the tree"
            raise disagreement(subject, present[0], outline(first), rank, outline(trees[rank]))
    like = first if trees[own] is None else trees[own]
    if like is None or isinstance(like, View):
        return like and visit(like, trees)

    def descend(key: object, children: Sequence[Tree]) -> Tree:
        return match(children, own, visit, may_be_none, (*path, key))

    if not isinstance(like, dict):
        return rebuild(like, [descend(at, [tree and tree[at] for tree in trees]) for at in range(len(like))])
    distinct = {id(tree): tree for tree in trees if tree is not None}
    by_text = {identity: {key_text(key): child for key, child in tree.items()} for identity, tree in distinct.items()}
    for rank in present:
        if trees[rank] is not first and (differing := by_text[id(first)].keys() ^ by_text[id(trees[rank])].keys()):
            text = min(differing)
            holds = [f"the key {text}", "no such key"]
            if text not in by_text[id(first)]:
                holds.reverse()
            raise disagreement(f"the keys of {format_path(path)}", present[0], holds[0], rank, holds[1])
    keys = {key_text(key): key for key in like}
    results = {
        text: descend(keys[text], [None if tree is None else by_text[id(tree)][text] for tree in trees])
        for text in sorted(keys)
    }
    return rebuild(like, [results[text] for text in keys])
