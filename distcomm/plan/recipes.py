"""Writes a call's recipe: the steps of its stages in a row, of which at most one is a collective."""

from typing import Any, NamedTuple

from distcomm.plan.arguments import frozen
from distcomm.plan.collectives import COLLECTIVES, Caller, Traffic
from distcomm.plan.kernels import KERNELS
from distcomm.plan.steps import Collective, Local
from distcomm.tensors.trees import Tree

Stages = tuple[tuple[Any, ...], ...]  # Each is the name of a call, and then its arguments.

# Each of these makes the result at a path from the tensors at that path alone, and in the same way for every path.
_LEAFWISE = {
    *("all_reduce", "reduce", "reduce_scatter", "all_gather", "gather", "broadcast", "scatter", "all_to_all"),
    *("copy", "repeat", "shard", "tile"),
}
_ROOT_AT = {"reduce": 2, "gather": 1}  # Only the root gets a result from these, and this is its place in the stage.


class Recipe(NamedTuple):
    steps: list[Local | Collective]
    traffic: Traffic | None
    leafwise: bool  # If so, equal inputs give equal results.


def write_recipe(stages: Stages, rank: int, size: int) -> Recipe:
    """The stages have been frozen."""
    steps: list[Local | Collective] = []
    traffic, leafwise = None, True
    for name, *values in stages:
        if name in KERNELS:
            steps.append(KERNELS[name](*values))
        else:
            traffic = COLLECTIVES[name](Caller(name, rank, size), *values)
            steps.append(traffic.step)
        leafwise = leafwise and name in _LEAFWISE
    return Recipe(steps, traffic, leafwise)


def call_name(stages: Stages) -> str:
    return str(stages[0][0]) if len(stages) == 1 else f"Pipeline({', '.join(stage[0] for stage in stages)})"


def wanted_out(stages: Stages, rank: int, out: Tree) -> Tree:
    """None on a rank that gets no result, where `out` is not even looked at."""
    for stage in stages if out is not None else ():
        if stage[0] in _ROOT_AT:
            root = frozen(stage[_ROOT_AT[stage[0]]])
            return out if type(root) is int and root == rank else None
    return out
