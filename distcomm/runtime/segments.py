"""Runs a pipeline's stages as segments, each one plan with at most one collective."""

from functools import partial
from itertools import pairwise
from typing import Any

import distcomm._native as _native
from distcomm.plan.collectives import COLLECTIVES
from distcomm.plan.recipes import Stages, wanted_out
from distcomm.runtime import local
from distcomm.runtime.binding import Workspace
from distcomm.runtime.bound import Bound, BoundSegment
from distcomm.runtime.call import Call
from distcomm.runtime.calls import Calls
from distcomm.runtime.work import local_worker
from distcomm.tensors.trees import Tree, snapshot


def _cut(stages: Stages) -> list[Stages]:
    """Of the stages between two collectives the last joins the second, if there are several; the rest, the first."""
    at = [index for index, stage in enumerate(stages) if stage[0] in COLLECTIVES]
    starts = [0] + [later - (later - earlier > 2) for earlier, later in pairwise(at)]
    return [stages[start:end] for start, end in zip(starts, [*starts[1:], len(stages)], strict=True)]


class Segments:
    def __init__(self, stages: Stages, calls: Calls | None) -> None:
        self._stages, self._segments = stages, _cut(stages or (("copy",),))
        self._calls = calls if any(stage[0] in COLLECTIVES for stage in stages) else None
        self._workspaces = [*(Workspace(keeps_results=True) for _ in self._segments[1:]), Workspace()]

    def call(self, x: Tree, out: Tree, async_op: bool) -> Any:
        calls, first, workspace = self._calls, self._segments[0], self._workspaces[0]
        if not calls:
            if not async_op:
                return local.run_local(first, x, out, workspace)
            call = local.recipes.read(first, x, out, workspace, later=True)
            return local_worker.submit(lambda: local.perform(call), call.handoff, new_results=out is None)
        out = wanted_out(self._segments[-1], calls.member.rank, out)
        if len(self._segments) == 1:
            return calls.collective(first, x, out, async_op, workspace)
        return self._chain(calls, x, out, async_op)

    def _chain(self, calls: Calls, x: Tree, out: Tree, async_op: bool) -> Any:
        """All segments run within one turn."""
        first = calls.recipes.read(self._segments[0], x, None, self._workspaces[0])
        handoff, held = None, out
        if async_op:  # If `out` is bad, that is reported later, in the call's turn.
            tensors = _native.Tensors(None, None, out)
            handoff, held = calls.recipes.handoff(first.tensors, tensors), out if tensors.failure else snapshot(out)
            first = first._replace(handoff=handoff)

        def run(start: Call) -> Tree:
            tree = calls.perform(start)
            for at, stages in enumerate(self._segments[1:], start=1):
                given = held if at == len(self._segments) - 1 else None
                call = calls.recipes.read(stages, tree, given, self._workspaces[at])
                tree = calls.perform(call._replace(handoff=handoff))
            return tree if out is None else out

        def job(start: Call = first) -> Tree:
            return calls.in_a_row(partial(run, start))

        if async_op:
            return calls.member.later(job, handoff, new_results=out is None)
        return calls.or_differentiated(self._stages, x, first, job) if out is None else calls.member.now(job)

    def bind(self, x: Tree, out: Tree) -> Bound:
        calls, bound = self._calls, []
        if calls:
            out = wanted_out(self._segments[-1], calls.member.rank, out)
        for at, stages in enumerate(self._segments, start=1):
            bound.append(BoundSegment(stages, x, out if at == len(self._segments) else None, calls))
            x = bound[-1].result
        return Bound(bound, calls)
