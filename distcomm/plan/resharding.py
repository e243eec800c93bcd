"""Finds each tensor's two layouts among what the ranks have said, and lowers a whole tree to boxes.

A rank's layouts travel in its description, since one that has no part in a DTensor cannot know that one's layout.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from distcomm.plan.adjoints import Exchange
from distcomm.plan.boxes import Pieces, lower, whole_shape
from distcomm.plan.reports import disagreement
from distcomm.plan.steps import Boxes
from distcomm.tensors.keys import key_text
from distcomm.tensors.layout import COPY, Layout, layout_text, read_layout
from distcomm.tensors.trees import MAX_DEPTH, Tree, children
from distcomm.tensors.view import Path, Shape, format_path

_SIDES = ("source", "target")
_OWN = ""  # It follows the keys of a DTensor's own layout, and is the text of no key.

Stated = tuple[tuple[tuple[str, ...], str], ...]  # the keys that lead to each layout of a tree, and its text


class Survey(NamedTuple):
    """What the planner has learnt from the descriptions. Ranks that have said the same share an index."""

    index_of: list[int]  # by rank
    layouts: list[str]  # by index
    outputs: list[list[tuple[Path, Shape]]]  # by index
    inputs: list[tuple[Path, list[Shape | None]]]  # by tensor, and then by index


def state(name: str, layouts: Tree) -> Stated:
    """A layout, or a tree of them, as plain values."""

    def walk(node: Tree, path: Path) -> Iterator[tuple[tuple[str, ...], str]]:
        if isinstance(node, Layout):
            yield keys_of(path), layout_text(node)
        elif (below := children(node)) is not None and len(path) <= MAX_DEPTH:
            for key, child in below.items():
                yield from walk(child, (*path, key))
        elif node is not None:
            raise TypeError(f"{format_path(path)} must be a Layout, or a tree of them, not a {type(node).__name__}")

    return (((), layout_text(layouts)),) if isinstance(layouts, Layout) else tuple(walk(layouts, (name,)))


def state_own(layouts: Iterable[tuple[Path, Layout]]) -> Stated:
    """Those of DTensors. They overrule a layout that any rank has given for a subtree around them."""
    return tuple(((*keys_of(path), _OWN), layout_text(layout)) for path, layout in layouts)


def describe(source: Stated, target: Stated) -> str:
    """Each layout is written once, however many tensors have it."""
    texts = sorted({text for _, text in source + target})
    numbers = {text: number for number, text in enumerate(texts)}
    return json.dumps([texts, *(sorted((keys, numbers[text]) for keys, text in side) for side in (source, target))])


def keys_of(path: Path) -> tuple[str, ...]:
    return tuple(map(key_text, path[1:]))


@lru_cache(maxsize=16)
def _read(described: str) -> list[dict[tuple[str, ...], Layout]]:
    texts, *sides = json.loads(described)
    return [{tuple(keys): read_layout(texts[number]) for keys, number in side} for side in sides]


def _find(layouts: dict[tuple[str, ...], Layout], keys: tuple[str, ...]) -> Layout | None:
    given = (layouts.get(keys[:depth]) for depth in range(len(keys) + 1))
    return layouts.get((*keys, _OWN)) or next(filter(None, given), None)


def _layout(side: int, path: Path, speakers: dict[str, int]) -> Layout:
    """`speakers` gives the first rank for each description of layouts."""
    keys, found = keys_of(path), dict[Layout, int]()
    said = [(_read(described)[side], rank) for described, rank in speakers.items()]
    owners = [(layouts, rank) for layouts, rank in said if (*keys, _OWN) in layouts]
    for layouts, rank in owners or said:
        if layout := _find(layouts, keys):
            found.setdefault(layout, rank)
    if not found:
        raise ValueError(f"{format_path(path)} has no {_SIDES[side]}: a tensor that is no DTensor needs a Layout")
    (first, first_rank), *others = found.items()
    for other, rank in others:
        raise disagreement(f"the {_SIDES[side]} of {format_path(path)}", first_rank, first, rank, other)
    return first


def lower_tree(survey: Survey, rank: int, host_of: Sequence[int]) -> list[Boxes]:
    speakers: dict[str, int] = {}
    for speaker, index in enumerate(survey.index_of):
        speakers.setdefault(survey.layouts[index], speaker)
    outputs = [{keys_of(path): shape for path, shape in each} for each in survey.outputs]

    def pieces(layout: Layout, shapes: Sequence[Shape | None]) -> Pieces:
        by_rank = enumerate(map(shapes.__getitem__, survey.index_of))
        return Pieces(layout, {holder: shape for holder, shape in by_rank if shape is not None})

    known: dict[Any, Boxes] = {}  # Most of a model's tensors are like another.
    turns: dict[Any, int] = {}
    lowered = []
    for path, shapes in survey.inputs:
        source, target = (_layout(side, path, speakers) for side in range(2))
        outs = [each.get(keys_of(path)) for each in outputs]
        # Where several ranks could send, they take turns with the tensors of each kind, and so share the bytes.
        kind = (source, target, *shapes, *outs)
        turn = turns[kind] = (turns.get(kind, len(turns) - 1) + 1) % _copies(source, len(host_of))
        if (kind, turn) not in known:
            name = format_path(("", *path[1:]))
            known[kind, turn] = lower(name, pieces(source, shapes), pieces(target, outs), rank, host_of, turn)
        lowered.append(known[kind, turn])
    return lowered


@lru_cache(maxsize=256)
def _copies(layout: Layout, size: int) -> int:
    """How many ranks hold each piece."""
    grid = (size,) if layout.ranks is None else np.shape(layout.ranks)
    return prod(ranks for axis, ranks in zip(layout.axes or (COPY,), grid, strict=True) if axis == COPY)


def holds_once(source: Stated, target: Stated, keys: tuple[str, ...], size: int) -> bool:
    """Whether those layouts of a tensor that this rank knows give each element one place."""
    known = filter(None, (_find(side, keys) for side in _read(describe(source, target))))
    return not any(any(layout.halo) or _copies(layout, size) > 1 for layout in known)


def reverse(call: Exchange, source: Stated, target: Stated) -> tuple[Stated, Stated]:
    """The layouts that take a list of the call's results back to where they came from."""
    sides = _read(describe(source, target))
    sources, targets = [], []
    for keys, passed in zip(call.keys, call.passed, strict=True):
        before, after = (_find(side, keys) for side in sides)
        if before and after and None in after.axes and None not in before.axes and before.shape is None:
            pieces = Pieces(before, {rank: each.shape for rank, each in enumerate(passed) if each})
            after = Layout(*after.axes, ranks=after.ranks, shape=whole_shape(pieces, call.size))
        sources.append(after)
        targets.append(before)
    return state("source", sources), state("target", targets)
