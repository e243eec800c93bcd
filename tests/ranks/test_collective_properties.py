"""The collectives against the model, over drawn shapes, axes, dtypes and layouts."""

import math

import pytest
from hypothesis import strategies as st
from support.data import DTYPES_OF_OP, FLOATS, OPS, values
from support.kinds import MIXED
from support.ranks import check_call
from support.strategies import LENGTHS, axes, drawn_by_rank_0, partitions, resized, shapes

from distcomm.host.transport import HostTransport

pytestmark = pytest.mark.mpi

REDUCING = ("all_reduce", "reduce_scatter", "reduce")


@st.composite
def cases(draw, size, dtypes):
    """A call's name, its options, and each rank's list of (shape, dtype)."""
    name = draw(st.sampled_from([*REDUCING, "all_gather", "gather", "all_to_all", "broadcast", "scatter"]))
    shape, options = draw(shapes(1, 3)), {}
    axis = draw(st.none() | axes(len(shape)))
    by_rank = [shape] * size
    if name in REDUCING:
        options["op"] = draw(st.sampled_from(OPS))
        dtypes = DTYPES_OF_OP[options["op"]]
    if name in ("reduce", "gather", "broadcast", "scatter"):
        options["root"] = draw(st.integers(0, size - 1))
    if name in (*REDUCING, "all_gather", "gather"):
        options["dtype"] = draw(st.none() | st.sampled_from([dtype.name for dtype in FLOATS]))
    if name in ("reduce_scatter", "scatter"):
        options["axis"] = axis
        options["sizes"] = draw(st.none() | partitions(math.prod(shape) if axis is None else shape[axis], size))
    if name in ("all_gather", "gather") and draw(st.booleans()):
        options |= {"axis": draw(axes(len(shape) + 1)), "stack": True}
    elif name in ("all_gather", "gather", "all_to_all"):
        by_rank = [resized(shape, axis or 0, draw(LENGTHS)) for _ in range(size)]
        split_axis = None if axis is None else draw(axes(len(shape)))
        options |= {"split_axis": split_axis, "concat_axis": axis} if name == "all_to_all" else {"axis": axis}
    names = draw(st.lists(st.sampled_from([dtype.name for dtype in dtypes]), min_size=1, max_size=3))
    return name, options, [[(shape, dtype) for dtype in names] for shape in by_rank]


def check_drawn_calls(world, kind):
    for name, options, specs in drawn_by_rank_0(world, cases(world.size, kind.dtypes)):

        def make(rank, specs=specs):
            return [values(shape, dtype, (rank, i)) for i, (shape, dtype) in enumerate(specs[rank])]

        check_call(world, kind, name, make, layouts=(MIXED,), **options)


def test_drawn_calls(world, kind):
    check_drawn_calls(world, kind)


def test_drawn_calls_in_tiny_chunks(world, host, monkeypatch):
    """Small tensors then meet every way in which chunks begin and end."""
    usual = HostTransport.slots

    def tiny(transport, schedule):
        slots = usual(transport, schedule)
        return slots._replace(nbytes=64, lone=slots.lone and 24)

    monkeypatch.setattr(HostTransport, "slots", tiny)
    with world.split(0) as group:
        check_drawn_calls(group, host)
