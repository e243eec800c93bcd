"""The plan of one point-to-point message: a tree's tensors end to end."""

from dataclasses import replace
from typing import NamedTuple

from distcomm.plan.runs import DST, SRC, Run, chunked, in_order, link_whole, reverse
from distcomm.tensors.view import HOST, View

_WIRE = -1


class Part(NamedTuple):
    runs: list[Run]  # between one tensor and the wire
    nbytes: int


def message_parts(views: list[View], packing: bool) -> list[Part]:
    """The widest dtypes go first, so that every element is aligned with no padding."""
    parts = []
    for view in sorted(views, key=lambda view: -view.dtype.size):
        wire = replace(view, swapped=False, device=HOST)
        wire.place(_WIRE)
        runs = link_whole(view, wire) if packing else reverse(link_whole(view, wire))
        parts.append(Part([in_order(run, DST if packing else SRC) for run in runs], view.nbytes))
    return parts


def plain_part(nbytes: int, packing: bool) -> Part:
    """For the bytes of a buffer in slot 0."""
    runs = [Run(0, _WIRE, 0, 0, 1, 1, ((nbytes, 1, 1),))]
    return Part(runs if packing else reverse(runs), nbytes)


def message_chunks(parts: list[Part], buffer_slot: int, chunk_bytes: int, packing: bool) -> list[list[Run]]:
    """For each chunk, the runs between the tensors and a buffer."""
    side, position = DST if packing else SRC, 0
    runs: list[Run] = []
    for part in parts:
        runs += [run.moved(side, buffer_slot, position) for run in part.runs]
        position += part.nbytes
    return chunked(runs, side, chunk_bytes, -(-position // chunk_bytes))
