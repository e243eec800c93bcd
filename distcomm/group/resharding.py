"""Group.reshard."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from distcomm.plan.resharding import state, state_own
from distcomm.runtime.calls import Calls
from distcomm.tensors.dtensors import has_dtensors, layouts_of, local_pieces
from distcomm.tensors.trees import Tree


def reshard(
    calls: Calls, ranks: Sequence[int], x: Tree, source: Tree, target: Tree, dtype: Any, out: Tree, async_op: bool
) -> Any:
    """`ranks` are the group's members, by their ranks in the whole job."""
    pieces = out
    try:
        sources, targets = state("source", source), state("target", target)
        if has_dtensors(x):
            sources += state_own(layouts_of(x, ("x",), tuple(ranks)))
            x = local_pieces(x)
        if has_dtensors(out):
            targets += state_own(layouts_of(out, ("out",), tuple(ranks)))
            pieces = local_pieces(out)
        stages = (("reshard", sources, targets, dtype),)
    except Exception as error:  # A container's own code may raise anything.
        return calls.refuse("reshard", error, async_op)
    if pieces is out:
        return calls.collective(stages, x, out, async_op)
    # The call writes the pieces, but returns the caller's DTensors.
    call = calls.recipes.read(stages, x, pieces, later=async_op)._replace(out=out)
    job = partial(calls.perform, call)
    return calls.member.later(job, call.handoff) if async_op else calls.member.now(job)
