"""Runs a pipeline's stages as segments, each one program with at most one collective."""

import os
from itertools import pairwise
from typing import Any

from distcomm import _native
from distcomm.engines.streams import Handoff
from distcomm.errors import DistcommError
from distcomm.group.calls import Call, Calls, hold_out, read_call
from distcomm.group.work import Work, Worker, failed_work, finished_work
from distcomm.local import bind_local, finish_local, run_local
from distcomm.plan.collectives import COLLECTIVES
from distcomm.plan.compose import Stages, wanted_out
from distcomm.program import Workspace
from distcomm.tensors.libraries import is_number, is_torch, mark_written
from distcomm.tensors.trees import Tree, leaves, snapshot

_local_worker = Worker()
os.register_at_fork(after_in_child=_local_worker.reset)


def _cut(stages: Stages) -> list[Stages]:
    """Of the stages between two collectives the last joins the second, if there are several; the rest, the first."""
    at = [index for index, stage in enumerate(stages) if stage[0] in COLLECTIVES]
    starts = [0] + [later - (later - earlier > 2) for earlier, later in pairwise(at)]
    return [stages[start:end] for start, end in zip(starts, [*starts[1:], len(stages)], strict=True)]


class Segments:
    def __init__(self, stages: Stages, calls: Calls | None) -> None:
        self._segments = _cut(stages or (("densify",),))
        self._calls = calls if any(stage[0] in COLLECTIVES for stage in stages) else None
        self._workspace = Workspace()
        self._intermediates = [Workspace(keeps_results=True) for _ in self._segments[1:]]

    def call(self, x: Tree, out: Tree, async_op: bool) -> Any:
        calls, first = self._calls, self._segments[0]
        if not calls:
            if not async_op:
                return run_local(first, x, out, self._workspace)
            call = read_call(first, x, out, self._workspace, later=True)
            return _local_worker.submit(lambda: _finish(call), new_results=out is None)
        out = wanted_out(self._segments[-1], calls.member.rank, out)
        if len(self._segments) == 1:
            return calls.collective(first, x, out, async_op, self._workspace)
        call = read_call(first, x, None, self._intermediates[0], later=async_op)
        rest = self._following(out, async_op)

        def chain() -> Tree:
            tree = calls.perform(call)
            for stages, given, workspace, handoff in rest:
                tree = calls.perform(read_call(stages, tree, given, workspace)._replace(handoff=handoff))
            return tree if out is None else out

        return calls.member.later(chain, new_results=out is None) if async_op else calls.member.now(chain)

    def _following(self, out: Tree, later: bool) -> list[tuple[Stages, Tree, Workspace, Handoff | None]]:
        handoff = None
        if later:
            _, handoff, out = hold_out(out)
        outs = [None] * (len(self._segments) - 2) + [out]
        workspaces = [*self._intermediates[1:], self._workspace]
        return [(*each, handoff) for each in zip(self._segments[1:], outs, workspaces, strict=True)]

    def bind(self, x: Tree, out: Tree) -> "Bound":
        calls, links = self._calls, []
        if calls:
            out = wanted_out(self._segments[-1], calls.member.rank, out)
        for at, stages in enumerate(self._segments, start=1):
            links.append(_Link(stages, x, out if at == len(self._segments) else None, calls))
            x = links[-1].result
        return Bound(links, calls)


def _finish(call: Call) -> Tree:
    if call.failure:
        raise call.failure
    return call.returned(finish_local(call.stages, call.x, call.out, call.tensors, call.workspace, call.handoff))


class _Link:
    """One segment of a bound step."""

    def __init__(self, stages: Stages, x: Tree, out: Tree, calls: Calls | None) -> None:
        call = self.call = read_call(stages, x, out, later=True)._replace(handoff=None)
        self.given, self._calls = x, calls
        self._program: Any
        if calls:
            self._program, self.binding = calls.member.now(lambda: calls.agree_and_run(call, None, dry=True))
        elif call.failure:
            raise call.failure
        else:
            self._program, self.binding = bind_local(stages, call.x, call.out, call.tensors, None)
        self._program.pin(self.binding)
        self.result = self._program.finish(self.binding) if out is None else out
        # The caller can move the storage of a PyTorch result, and autograd must hear of each write to it.
        self._own_torch = [array for array in self.binding.result if is_torch(array)] if out is None else []
        self._own_place = _place(_native.Tensors(None, None, self._own_torch))
        self._watched = call.tensors.movable or bool(self._own_torch)
        self._reusable = None if out is not None or any(map(is_number, leaves(self.result))) else snapshot(self.result)
        simple = self._program.needs_no_finish and not self._watched and self.binding.scratch is None
        self.shortcut = self._program.shortcut(self.binding.addresses) if simple else None

    def read(self, x: Tree, later: bool) -> Call:
        """The bound call, unless a tensor has since been moved, resized or given other offsets."""
        call = self.call
        if x is not self.given or self._watched:
            x = call.x if x is self.given else x
            fresh = read_call(call.stages, x, call.out, later=later)._replace(callers_out=call.callers_out)
            if not fresh.tensors.complete or fresh.tensors.signature != call.tensors.signature:
                return fresh
            own_moved = self._own_torch and _place(_native.Tensors(None, None, self._own_torch)) != self._own_place
            if own_moved or fresh.tensors.placement != call.tensors.placement:
                if self._reusable is None:
                    return fresh
                return read_call(call.stages, x, self._reusable, later=later)._replace(callers_out=self.result)
        return call._replace(handoff=Handoff(call.tensors)) if later else call

    def run(self, call: Call) -> Tree:
        program, binding = self._program, self.binding
        if call.tensors is not self.call.tensors:
            return self._calls.perform(call) if self._calls else _finish(call)
        if self._calls:
            program, binding = self._calls.agree_and_run(call, (program, binding), dry=False)
        else:
            with program.placement.entered(call.handoff):
                program.run(binding)
        if self._own_torch:
            mark_written(self._own_torch)
        if binding is self.binding and program.needs_no_finish:
            return self.result
        return call.returned(program.finish(binding))


def _place(tensors: _native.Tensors) -> tuple[bytes, bytes]:
    return tensors.signature, tensors.placement


class Bound:
    def __init__(self, links: list[_Link], calls: Calls | None) -> None:
        self._links, self._calls, first = links, calls, links[0]
        self._shortcut = first.shortcut if len(links) == 1 else None
        self._tensors, self._result = first.binding.tensors, first.result
        self._wire = calls.member.wire if calls else None

    def _cut_short(self, shortcut: _native.Shortcut) -> bool:
        """Whether that has run the step."""
        call = self._links[0].call
        try:
            if shortcut.run(self._wire, self._tensors):
                return True
        except BaseException as error:
            raise (self._calls.interrupted(call.stages, error, self) if self._calls else error) from None
        if self._tensors.refused:  # if not, the call's flag may be that of a run that is still queued
            self._tensors.refused, call.tensors.refused = False, True
        return False

    def now(self) -> Tree:
        if self._shortcut and self._cut_short(self._shortcut):
            return self._result
        first = self._links[0]
        call = first.read(first.given, later=False)
        return self._calls.member.now(lambda: self._run(call)) if self._calls else first.run(call)

    def later(self) -> Work:
        if self._shortcut and self._calls:
            self._calls.member.check_threads()
            try:
                if self._shortcut.is_due(self._wire) and self._cut_short(self._shortcut):
                    return finished_work(lambda: self._result)
            except DistcommError as error:
                return failed_work(error)
        call = self._links[0].read(self._links[0].given, later=True)
        return (self._calls.member.later if self._calls else _local_worker.submit)(lambda: self._run(call))

    def _run(self, call: Call) -> Tree:
        tree = self._links[0].run(call)
        for link in self._links[1:]:
            tree = link.run(link.read(tree, later=False)._replace(handoff=call.handoff))
        return tree
