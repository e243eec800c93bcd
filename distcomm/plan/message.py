"""The plan of one point-to-point message: a tree's tensors end to end, in chunks."""

from dataclasses import replace

from distcomm.plan.runs import DST, SRC, Run, chunked, in_order, link_whole, reverse
from distcomm.tensors.view import HOST, View

CHUNK_BYTES = 2 << 20
_ALIGNMENT = 16


def message_bytes(views: list[View]) -> int:
    return sum(-(-view.nbytes // _ALIGNMENT) * _ALIGNMENT for view in views)


def chunk_sizes(total: int) -> list[int]:
    return [min(CHUNK_BYTES, total - start) for start in range(0, total, CHUNK_BYTES)]


def message_chunks(views: list[View], buffer_slot: int, packing: bool) -> list[list[Run]]:
    """For each chunk, the runs between the placed tensors and a buffer."""
    runs, position = [], 0
    for view in views:
        wire = replace(view, swapped=False, device=HOST)
        wire.place(buffer_slot, position)
        runs += link_whole(view, wire)
        position += message_bytes([view])
    side = DST if packing else SRC
    ordered = [in_order(run, side) for run in (runs if packing else reverse(runs))]
    return chunked(ordered, side, CHUNK_BYTES, len(chunk_sizes(position)))
