"""Puts a call's stages together: local passes around at most one collective, with the nearest two fused into it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from distcomm.plan.arguments import integer
from distcomm.plan.collectives import COLLECTIVES, Gathering
from distcomm.plan.kernels import KERNELS, SHAPED_BY_OUT, Stage
from distcomm.plan.lanes import Lanes, harmless_aliases
from distcomm.plan.parameters import PARAMETERS, check_call
from distcomm.plan.runs import NotOneTable, Run, Sum
from distcomm.plan.traffic import Traffic
from distcomm.tensors.overlap import check_distinct_elements
from distcomm.tensors.results import GivenResults, NewResults
from distcomm.tensors.trees import Tree, leaves
from distcomm.tensors.view import HOST, View

Stages = tuple[tuple[Any, ...], ...]  # each is a name, then arguments
_SCRATCH_ALIGNMENT = 256


@dataclass
class Plan:
    inputs: list[View]
    results: NewResults | GivenResults
    device: int  # the one GPU that the call uses, or HOST
    on_gpu: list[bool] = field(default_factory=list)  # by slot
    before: list[list[Run] | Sum] = field(default_factory=list)  # passes that write only scratch memory
    lanes: Lanes | None = None
    after: list[list[Run] | Sum] = field(default_factory=list)
    scratch: list[int] = field(default_factory=lambda: [0, 0])  # bytes on the host and on the GPU: the last two slots
    aliases: list[tuple[int, int] | None] = field(default_factory=list)


def collective_index(stages: Stages) -> int:
    return next((at for at, stage in enumerate(stages) if stage[0] in COLLECTIVES), len(stages))


def wanted_out(stages: Stages, rank: int, out: Tree) -> Tree:
    """None on a rank that gets no result, where `out` is not even looked at."""
    name, *values = stages[collective_index(stages)]
    if name not in ("reduce", "gather"):
        return out
    try:
        return out if integer("root", values[PARAMETERS[name].index("root")]) == rank else None
    except TypeError:  # planning reports it, to all ranks
        return None


def _chain(stages: Stages, tree: Tree, out: Tree, skip_none: bool) -> tuple[list[Stage], Tree]:
    planned = []
    for at, (name, *values) in enumerate(stages):
        if tree is None and skip_none:  # this rank has no data for the collective, or gets none from it
            break
        given = {"out": out} if name in SHAPED_BY_OUT and at == len(stages) - 1 else {}
        planned.append(KERNELS[name](tree, *values, **given))
        tree = planned[-1].result
    return planned, tree


def contribution(stages: Stages, inputs: Tree, size: int) -> tuple[str, dict[str, Any], Tree]:
    """The collective among the stages, its checked arguments, and the tree that this rank brings to it."""
    at = collective_index(stages)
    _, tree = _chain(stages[:at], inputs, None, skip_none=True)
    name, *values = stages[at]
    return name, check_call(name, values, tree, size), tree


def only_device(views: Sequence[View]) -> int:
    on_gpus = {view.device: view for view in views if view.device != HOST}
    if len(on_gpus) > 1:
        first, second, *_ = on_gpus.values()
        places = f"{first.name} is on GPU {first.device} and {second.name} on GPU {second.device}"
        raise ValueError(f"{places}, but one call uses one GPU")
    return next(iter(on_gpus), HOST)


def place_results(result: Tree, out: Tree, first_slot: int, exchanged: bool = False) -> NewResults | GivenResults:
    if out is None:
        return NewResults(result, first_slot, exchanged)
    results = GivenResults(result, out)
    for view in results.views:
        check_distinct_elements(view)
    return results


def compose(stages: Stages, inputs: Tree, out: Tree, gather: Callable[[Tree], Gathering] | None = None) -> Plan:
    """`gather` gives what all ranks bring to the collective, with the tree that it is handed as this rank's."""
    with suppress(NotOneTable):
        return _compose(stages, inputs, out, gather, fuse=True)
    # A by-numel stage met a strided layout. It gets a dense input and, if that is not enough, a dense output.
    if stages[0][0] in KERNELS:
        stages = (("densify",), *stages)
    with suppress(NotOneTable):
        return _compose(stages, inputs, out, gather, fuse=False)
    return _compose((*stages, ("densify",)), inputs, out, gather, fuse=False)


def _compose(stages: Stages, inputs: Tree, out: Tree, gather: Callable[[Tree], Gathering] | None, fuse: bool) -> Plan:
    at = collective_index(stages)
    before: list[Stage] = []
    traffic, sent, received = None, None, inputs
    if gather is not None:
        before, sent = _chain(stages[:at], inputs, None, skip_none=True)
        ranks = gather(sent)
        received, traffic = COLLECTIVES[stages[at][0]](ranks)
        if any(key.on_gpu for key in traffic.longest):
            traffic.tensors = max(len(leaves(tree)) for tree in {id(tree): tree for tree in ranks.trees}.values())
    after, result = _chain(stages[at + 1 :] if traffic else stages, received, out, skip_none=traffic is not None)

    sources = leaves(inputs)
    results = place_results(result, out, len(sources), exchanged=traffic is not None and not after)
    plan = Plan(sources, results, only_device(sources + results.views))
    plan.on_gpu = [view.device != HOST for view in sources + results.views] + [False, True]
    pack = before.pop() if fuse and before and before[-1].fusable else None
    unpack = after.pop(0) if fuse and traffic and after and after[0].fusable and not after[0].skips else None

    in_scratch = [stage.result for stage in before + after[:-1]]
    if unpack and after:
        in_scratch.append(unpack.result)
    elif traffic and after:
        in_scratch.append(received)
    for view in leaves(in_scratch):
        memory = view.device != HOST
        view.place(len(plan.on_gpu) - 2 + memory, plan.scratch[memory])
        plan.scratch[memory] += -(-view.nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT

    if traffic:
        plan.lanes = _lanes(traffic, pack, sent, unpack, received)
    plan.aliases = harmless_aliases(traffic.aliases if traffic and out is not None else (), len(sources), results.views)
    plan.before, plan.after = [stage.runs() for stage in before], [stage.runs() for stage in after]
    return plan


def _lanes(traffic: Traffic, pack: Stage | None, sent: Tree, unpack: Stage | None, received: Tree) -> Lanes:
    """A fused stage's tensors exist only on the wire, each under a negative slot of its own."""
    if pack:
        for slices in traffic.sources:
            slices.cut.view.dtype = slices.dtype  # so the stage's own runs do the cast
    fused: list[dict[int, list[Run]]] = []
    for stage, tree in ((pack, sent), (unpack, received)):
        by_slot = defaultdict(list)
        if stage:
            for number, view in enumerate(leaves(tree), start=1):
                view.place(-number)
            runs = stage.runs()
            assert not isinstance(runs, Sum)
            for run in runs:
                by_slot[min(run.src, run.dst)].append(run)
        fused.append(by_slot)
    return Lanes(traffic, *fused)
