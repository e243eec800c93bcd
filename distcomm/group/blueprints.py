"""A blueprint is a collective's plan less its tensors. Compiled code fills it in, so new shapes need no planning here.

It is read off the plan for one sample tensor. A call that does not fit it, as no bad call does, is planned in full.
"""

from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple, get_args

from distcomm.dtypes import DTYPES, DType
from distcomm.group.agreement import describe
from distcomm.group.exchange import routed
from distcomm.plan.arguments import check_reducible, result_dtype
from distcomm.plan.collectives import COLLECTIVES, Gathering
from distcomm.plan.handling import Handling, handling_of
from distcomm.plan.lanes import op_and_divisor
from distcomm.plan.parameters import PARAMETERS, check_call
from distcomm.plan.traffic import Pattern, Traffic
from distcomm.schedules.choice import SMALL_LANE
from distcomm.schedules.routes import Route
from distcomm.schedules.steps import Schedule
from distcomm.tensors.libraries import mark_written, view_of
from distcomm.tensors.results import HOST_MEMORY
from distcomm.tensors.trees import Tree, with_leaves
from distcomm.tensors.view import HOST, MAX_DIMS, View
from distcomm.transports.host import HostTransport, Slots

_AXES = ("axis", "split_axis", "concat_axis")
_NAMES = (*get_args(Pattern), "all_gather_object")


class Way(NamedTuple):
    schedule: Schedule
    route: Route
    slots: Slots


class Ways(NamedTuple):
    small: Way
    large: Way
    small_lane: int  # bytes
    cache_sharers: int


class Blueprint(NamedTuple):
    digest: int
    cuts: bool  # each input, into a slice for every rank
    joins: bool  # each result, from a slice of every rank
    stacks: bool
    axis: int | None
    sent: list[int]  # the lanes of an input's slices; none if this rank sends nothing
    kept: list[int]  # likewise for a result's
    op: int
    divisor: int
    ways: Ways
    comparison: Ways | None  # how ranks gather each other's lengths, if those may differ
    handling: Callable[[Any], Handling]


class Source(NamedTuple):
    """What native/blueprint_calls.h is given."""

    rank: int
    size: int
    sizes_at: dict[str, int]  # for each collective that has blueprints, the place of `sizes` in its stage, or 0
    draw: Callable[[Sequence[Any]], Blueprint | None]
    result_tree: Callable[[Tree, list[Any], bool], Tree]
    mark_written: Callable[[list[Any]], None]
    host_memory: int


def source(host: HostTransport, rank: int, ordered: bool) -> Source:
    sizes_at = {name: PARAMETERS[name].index("sizes") + 1 if "sizes" in PARAMETERS[name] else 0 for name in _NAMES}
    draw = partial(_draw, host, rank, ordered)
    return Source(rank, host.topology.size, sizes_at, draw, with_leaves, mark_written, HOST_MEMORY)


def _draw(host: HostTransport, rank: int, ordered: bool, stage: Sequence[Any]) -> Blueprint | None:
    (name, *values), size = stage, host.topology.size
    arguments = check_call(name, values, None, size)
    axis, *other_axes = {arguments[each] for each in _AXES if each in arguments} or {None}
    if other_axes or abs(axis or 0) > MAX_DIMS:
        return None
    by_numel = arguments | dict.fromkeys((*_AXES, "sizes"))
    cast = DTYPES.get(arguments.get("dtype", ""))

    def sample(dtype: DType) -> Traffic:
        view = View(dtype, (size,), "numpy", HOST, ("x",))
        return COLLECTIVES[name](Gathering(rank, [view] * size, [by_numel] * size))[1]

    def handling(array: Any) -> Handling:
        view = view_of(array, ("x",), 0)
        if "op" in arguments:
            check_reducible(view, arguments["op"])
        traffic = sample(view.dtype)
        sent = traffic.sources[0].dtype if traffic.sources else view.dtype
        return handling_of(view, sent, result_dtype(view, cast), next(iter(traffic.longest)).elements)

    def ways(pattern: Pattern, root: int) -> Ways:
        both = (routed(pattern, host.topology, root, large, ordered, rank) for large in (False, True))
        small, large = (Way(schedule, route, host.slots(schedule)) for schedule, route in both)
        return Ways(small, large, SMALL_LANE, host.cache_sharers)

    traffic, stacks = sample(DTYPES["float32"]), arguments.get("stack", False)
    joins = "stack" in arguments or "concat_axis" in arguments
    op, divisor = op_and_divisor(traffic.op, size)
    return Blueprint(
        digest=int.from_bytes(blake2b(describe(call=name, arguments=arguments), digest_size=8).digest()),
        cuts="sizes" in arguments,
        joins=joins,
        stacks=stacks,
        axis=axis,
        sent=[lane for slices in traffic.sources for lane in slices.lanes],
        kept=[lane for slices in traffic.targets for lane in slices.lanes],
        op=op,
        divisor=divisor,
        ways=ways(traffic.pattern, traffic.root),
        comparison=ways("all_gather", 0) if joins and not stacks else None,
        handling=handling,
    )
