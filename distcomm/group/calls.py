"""A collective's way from its arguments to its result.

A repeated call finds its program in the cache, and posts the digest of what all ranks described when that was planned.
A new one fills in a blueprint if it can. If any rank posts something else, and not just for other lengths, all describe
their calls, plan anew or raise, and try again.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from distcomm import _native
from distcomm.engines.streams import Handoff, current_device
from distcomm.errors import MismatchError, PeerError, located
from distcomm.group import blueprints
from distcomm.group.agreement import Descriptions, check_failures, check_same, describe, describe_failure
from distcomm.group.exchange import CollectiveProgram
from distcomm.group.gpu import GpuSite, GpuUnavailable, gpu_range
from distcomm.group.member import Member
from distcomm.group.work import Work, failed_work, finished_work
from distcomm.local import call_name
from distcomm.plan.arguments import frozen
from distcomm.plan.collectives import Gathering
from distcomm.plan.compose import Stages, compose, contribution
from distcomm.plan.matching import disagreement
from distcomm.plan_cache import PlanCache
from distcomm.program import Binding, Workspace
from distcomm.tensors.description import decode, encode
from distcomm.tensors.trees import Tree, leaves, read_views, snapshot
from distcomm.tensors.view import HOST

_Tensors = _native.Tensors
# A program gives way to a blueprint. But if it is then needed again, some rank alternates between calls that have one
# and calls that do not, and only full plans for all of them end the description rounds. The limit lets that pass.
_INSISTENCE = 8


class Call(NamedTuple):
    stages: Stages
    x: Tree
    out: Tree
    tensors: _native.Tensors
    workspace: Workspace | None = None
    handoff: Handoff | None = None
    failure: Exception | None = None  # found before the trees were read
    callers_out: Tree = None  # if `out` is a snapshot of it

    def returned(self, result: Tree) -> Tree:
        return result if self.callers_out is None else self.callers_out


def read_call(stages: Stages, x: Tree, out: Tree, workspace: Workspace | None = None, later: bool = False) -> Call:
    call = Call(stages, x, out, _native.Tensors(stages, x, out), workspace)
    return _for_later(call) if later else call


def _for_later(call: Call) -> Call:
    """Keeps the lists and dicts as they are now."""
    stages, x, out, tensors, workspace = call[:5]
    if not tensors.complete:
        try:
            read_views(tensors, x, out)
        except Exception as error:
            return Call(stages, None, None, tensors, failure=error)
    return Call(frozen(stages), snapshot(x), snapshot(out), tensors, workspace, Handoff(tensors), callers_out=out)


def hold_out(out: Tree) -> tuple[_native.Tensors, Handoff, Tree]:
    """Reads an `out` whose inputs come later. If it is bad, that is reported then, in the call's turn."""
    tensors = _native.Tensors(None, None, out)
    return tensors, Handoff(tensors), snapshot(out) if tensors.complete else out


class _Filled(NamedTuple):
    """Stands for the program of a call that a blueprint has run."""

    nbytes: int
    transport: str

    def finish(self, binding: Binding, workspace: Workspace | None) -> Tree:
        return binding.result


_Done = tuple[CollectiveProgram | _Filled, Binding]


class _Refused(Exception):
    """All ranks stop the call at the same point, so the group is still in step."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Calls:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.gpu = GpuSite(member.site)
        self._wire = member.wire
        source = blueprints.source(member.site.host, member.rank, member.site.settings.ordered)
        self._blueprints = _native.BlueprintCalls(self._wire, source)
        self._programs: PlanCache[CollectiveProgram] = PlanCache(self._wire, self._blueprints)
        self.shortcuts = self._programs.shortcuts
        member.on_retire += [self._programs.clear, self._blueprints.clear, self.gpu.release]

    def collective(self, stages: Stages, x: Tree, out: Tree, async_op: bool, workspace: Workspace | None = None) -> Any:
        if async_op:
            return self._issue(stages, x, out, workspace)
        try:
            found = self.shortcuts.replay(stages, x, out)
        except BaseException as error:
            return self.resume(stages, x, out, error)
        return self.resume(stages, x, out, found, workspace) if type(found) is _Tensors else found

    def _issue(self, stages: Stages, x: Tree, out: Tree, workspace: Workspace | None) -> Work:
        self.member.check_threads()
        try:
            found = self.shortcuts.replay(stages, x, out, True)
        except BaseException as error:
            return failed_work(self.interrupted(stages, error, x, out, self.shortcuts.interrupted))
        if type(found) is not _Tensors:
            return finished_work(lambda: found)
        call = _for_later(Call(stages, x, out, found, workspace))
        return self.member.later(partial(self.perform, call), new_results=out is None)

    def resume(
        self,
        stages: Stages,
        x: Tree,
        out: Tree,
        found: _native.Tensors | BaseException,
        workspace: Workspace | None = None,
    ) -> Tree:
        """Goes on where the shortcuts gave no result, for `collective` and for native/entry.cpp."""
        if isinstance(found, BaseException):
            raise self.interrupted(stages, found, x, out, self.shortcuts.interrupted) from None
        return self.member.now(partial(self.perform, Call(stages, x, out, found, workspace)))

    def converted(
        self, stages: Stages, before: Callable[[], Tree], after: Callable[[Tree], Any], async_op: bool
    ) -> Any:
        """A collective on the tree that `before` makes, whose result goes through `after` within the same turn."""
        try:
            call = read_call(stages, before(), None)
        except (ValueError, TypeError) as error:
            return self.refuse(stages[0][0], error, async_op)
        return (self.member.later if async_op else self.member.now)(lambda: after(self.perform(call)))

    def refuse(self, name: str, error: Exception, async_op: bool) -> Any:
        """Tells the other ranks that this one cannot make the call. The error is raised here, or by the work."""
        call = Call(((name,),), None, None, _native.Tensors(None, None, None), failure=error)
        return (self.member.later if async_op else self.member.now)(lambda: self.perform(call))

    def interrupted(self, stages: Stages, error: BaseException, *in_use: object) -> BaseException:
        return self.member.fail(self._title(stages), error, *in_use)

    def _title(self, stages: Stages) -> str:
        return f"{call_name(stages)} #{self._wire.finished + 1}"

    def perform(self, call: Call) -> Tree:
        """The caller holds the group's turn."""
        program, binding = self.agree_and_run(call, None, dry=False)
        return call.returned(program.finish(binding, call.workspace))

    def agree_and_run(self, call: Call, bound: tuple[CollectiveProgram, Binding] | None, dry: bool) -> _Done:
        """A dry run plans and binds, but moves nothing."""
        member, timeline = self.member, self.member.site.timeline
        member.check_usable(call.stages[0][0])
        try:
            done = (self._traced if timeline else self._negotiate)(call, bound, dry)
        except _Refused as refused:
            title, error = self._title(call.stages), refused.error
            self._wire.finished += 1
            if isinstance(error, PeerError | MismatchError):
                raise type(error)(f"{title}: {error}") from None
            raise located(error, f"{title} on rank {member.rank}") from None
        except BaseException as error:
            raise self.interrupted(call.stages, error, call) from None
        self._wire.finished += 1
        return done

    def _traced(self, call: Call, bound: tuple[CollectiveProgram, Binding] | None, dry: bool) -> _Done:
        timeline, channel, name = self.member.site.timeline, self.member.channel, call_name(call.stages)
        assert timeline
        details: dict[str, Any] = {"call": self._wire.finished + 1, "bytes": 0, "transport": self.member.site.host.name}
        start, waited = time.time_ns(), self._wire.waited + channel.waited
        try:
            with gpu_range(name, call.tensors):
                program, binding = self._negotiate(call, bound, dry)
            details.update(bytes=program.nbytes, transport=program.transport)
            return program, binding
        except BaseException as error:
            details["error"] = repr(error.error if isinstance(error, _Refused) else error)
            raise
        finally:
            details["waited_us"] = round((self._wire.waited + channel.waited - waited) * 1e6)
            timeline.record(name, start, time.time_ns(), details)

    def _negotiate(self, call: Call, bound: tuple[CollectiveProgram, Binding] | None, dry: bool) -> _Done:
        failure, refused, compared = call.failure, call.tensors.refused, call.tensors.compared
        call.tensors.refused = False
        program, binding = bound or (None if failure or dry else self._programs.get(call.tensors, b""), None)
        while True:
            if program and not refused:
                with program.placement.entered(call.handoff):
                    try:
                        self.gpu.check_device(program.placement.device)
                        binding = binding or program.bind(call.tensors, call.out, call.workspace)
                    except Exception as error:
                        failure = error
                    else:
                        try:
                            if program.connect(binding) if dry else program.run(binding):
                                return program, binding
                        except GpuUnavailable as unavailable:
                            raise _Refused(unavailable.error) from None
                        refused = True
            if not compared:
                if done := self._fill(call, program, refused, willing=not (failure or dry or bound)):
                    return done
            elif not refused:
                self._wire.agree(0)
            compared = True
            program, failure = self._plan(call, program, failure, dry)
            refused, binding = False, bound[1] if bound and program and program.digest == bound[0].digest else None

    def _fill(self, call: Call, stale: CollectiveProgram | None, refused: bool, willing: bool) -> _Done | None:
        """The rounds in which blueprints are tried. Every rank takes part in them, if only to refuse."""
        declines = (stale and stale.insistence) or (call.workspace and call.workspace.keeps_results)
        stages = call.stages if willing and not declines else None
        outcome = self._blueprints.negotiate(stages, call.x, call.out, call.tensors, refused)
        if not outcome:
            return None
        if stale:
            self._programs.drop(call.tensors, b"")
        result, nbytes = outcome
        return _Filled(nbytes, self.member.site.host.name), Binding(call.tensors, result)

    def _plan(
        self, call: Call, stale: CollectiveProgram | None, failure: Exception | None, dry: bool
    ) -> tuple[CollectiveProgram | None, Exception | None]:
        """The description round. Gives a program, or this rank's error that the others have yet to hear of."""
        views = None
        if not failure:
            try:
                if stale:
                    description = stale.description
                else:
                    views = read_views(call.tensors, call.x, call.out)
                    name, arguments, tree = contribution(call.stages, views[0], self.member.size)
                    description = describe(call=name, arguments=arguments, tree=encode(tree))
            except Exception as error:
                failure = error
        insisted = bool(stale and stale.insistence)
        if stale:
            stale.insistence -= insisted
        own = describe_failure(failure) if failure else description
        everyone = Descriptions(self.member.channel, own, dry, insisted)
        if failure:
            raise _Refused(failure)
        if len(set(everyone.dry)) > 1 and not any(fields.get("error") for fields in everyone.read()):
            binds, calls = everyone.dry.index(True), everyone.dry.index(False)
            raise _Refused(disagreement("the call", binds, "Pipeline.bind", calls, "a collective"))
        program = self._programs.get(call.tensors, everyone.identity)
        if program and not everyone.insisted:
            program.insistence = _INSISTENCE
        if not program:
            try:
                program = self._compile(
                    call, views or read_views(call.tensors, call.x, call.out), everyone, description
                )
            except (PeerError, MismatchError) as error:
                raise _Refused(error) from None
            except Exception as error:
                return None, error
            self._programs.put(call.tensors, everyone.identity, program, program.weight)
        self._programs.put(call.tensors, b"", program, program.weight, program.shortcut())
        return program, None

    def _compile(
        self, call: Call, views: tuple[Tree, Tree], everyone: Descriptions, description: bytes
    ) -> CollectiveProgram:
        said, rank = everyone.read(), self.member.rank
        check_failures(said)
        check_same(said, "call", "the call")
        devices = [view.device for view in leaves(views) if view.device != HOST]
        device = next(iter(devices), self.gpu.device)
        if device == HOST:
            device = call.handoff.device if call.handoff else current_device()
        speakers = set(everyone.speaker) - {everyone.speaker[rank]}
        trees = {speaker: decode(said[speaker]["tree"], device) for speaker in speakers}

        def gather(own: Tree) -> Gathering:
            all_trees = [trees.get(speaker, own) for speaker in everyone.speaker]
            return Gathering(rank, all_trees, [fields["arguments"] for fields in said])

        plan = compose(call.stages, *views, gather)
        if plan.lanes and plan.lanes.keys(on_gpu=True):
            plan.device = device  # even a rank that has none of the data takes part
        return CollectiveProgram(plan, self.member.site, self.gpu, description, everyone.digest)
