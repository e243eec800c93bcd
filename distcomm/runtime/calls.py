"""A collective's way from its arguments to its result.

The first attempt, in native/route/first_attempt.h, runs most calls from start to end. If it cannot, it hands back the
tensors that it has read, and the call goes on here with the same planner and the same plans.
"""

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import distcomm._native as _native
from distcomm.errors import MismatchError, PeerError, located, raised_by_handler
from distcomm.plan.adjoints import has_adjoint
from distcomm.plan.recipes import Stages, call_name
from distcomm.runtime.agreement import Agreement
from distcomm.runtime.binding import Binding, Workspace
from distcomm.runtime.call import Call, Differentiated, Gradients, RecipeBook
from distcomm.runtime.collective_gradients import differentiate
from distcomm.runtime.gpu_site import GpuSite, gpu_range
from distcomm.runtime.member import Member
from distcomm.runtime.sharing import Refused
from distcomm.runtime.work import Work, failed_work, finished_work
from distcomm.tensors.trees import Tree

_Tensors = _native.Tensors


class Calls:
    def __init__(self, member: Member) -> None:
        site = member.site
        self.member, self._wire = member, member.wire
        self.gpu = GpuSite(member)
        self.recipes = RecipeBook(member.rank, member.size, self.gpu.handoff, site.schedules)
        self.attempt = _native.FirstAttempt(self.recipes.planner, self._wire)
        self._try = self.attempt.call
        self._agreement = Agreement(site, self.recipes.planner, self.gpu, site.schedules("all_gather", 0))
        member.user = weakref.ref(self)
        member.on_retire += [self.recipes.planner.clear, self.gpu.release]

    def collective(self, stages: Stages, x: Tree, out: Tree, async_op: bool, workspace: Workspace | None = None) -> Any:
        if async_op:
            return self._issue(stages, x, out, workspace)
        try:
            found = self._try(stages, x, out)
        except BaseException as error:
            raise self.attempt_failed(stages, error) from None
        if type(found) is not _Tensors:
            return found
        call = self.recipes.call(stages, found, out, workspace)
        if out is not None:
            return self.member.now(partial(self.perform, call))
        return self.or_differentiated(stages, x, call, self.perform)

    def or_differentiated(self, stages: Stages, x: Tree, call: Call, job: Callable[[Call], Tree]) -> Tree:
        """Runs a job that begins with `call`. If `x` requires grad on any rank, it records the stages instead."""
        if not (call.requires_grad and all(map(has_adjoint, stages))):
            try:
                return self.member.now(partial(job, call._replace(gradients=Gradients.RESTARTS)))
            except Differentiated:
                pass
        return self.in_a_row(partial(differentiate, self, stages, x))

    def _issue(self, stages: Stages, x: Tree, out: Tree, workspace: Workspace | None) -> Work:
        self.member.check_threads()
        try:
            found = self._try(stages, x, out, True)
        except BaseException as error:
            return failed_work(self.attempt_failed(stages, error))
        if type(found) is not _Tensors:
            return finished_work(found)
        call = self.recipes.call(stages, found, out, workspace, later=True)
        handoff = None if stages[0][0] == "barrier" else call.handoff  # No rank has tensors in that.
        return self.member.later(partial(self.perform, call), handoff, new_results=out is None)

    def attempt_failed(self, stages: Stages, error: BaseException, *in_use: object) -> BaseException:
        """Gives the error to raise. One that came before or after the exchange leaves the group in step."""
        if self.attempt.interrupted is None:
            return error
        return self.member.fail(self._title(stages, self._wire.finished + 1), error, self.attempt.interrupted, *in_use)

    def converted(
        self, stages: Stages, before: Callable[[], Tree], after: Callable[[Tree], Any], async_op: bool
    ) -> Any:
        """A collective on the tree that `before` makes, whose result goes through `after` within the same turn."""
        try:
            call = self.recipes.read(stages, before(), None)
        except (ValueError, TypeError, MemoryError) as error:
            return self.refuse(stages[0][0], error, async_op)
        return self._on_host(lambda: after(self.perform(call)), async_op)

    def refuse(self, name: str, error: Exception, async_op: bool) -> Any:
        """Tells the other ranks that this one cannot make the call. The error is raised here, or by the work."""
        call = Call(((name,),), _Tensors(None, None, None), None, error)
        return self._on_host(lambda: self.perform(call), async_op)

    def _on_host(self, job: Callable[[], Any], async_op: bool) -> Any:
        """Runs a job that has no GPU tensors."""
        return self.member.later(job, handoff=None) if async_op else self.member.now(job)

    def in_a_row(self, job: Callable[[], Tree]) -> Tree:
        """Runs a job of several collectives. If a signal stops it between two, the other ranks wait for the rest."""
        try:
            return job()
        except BaseException as error:
            if not isinstance(error, Exception) or raised_by_handler(error):
                self.member.fail("a pipeline", error)
            raise

    def perform(self, call: Call) -> Tree:
        """The caller holds the group's turn."""
        return self.agree_and_run(call).finish(call.out)

    def agree_and_run(self, call: Call, bound: Binding | None = None, only_binds: bool = False) -> Binding:
        member, wire = self.member, self._wire
        member.check_usable(call.stages[0][0])
        try:
            binding = (self._traced if member.site.timeline else self._agreement.run)(call, bound, only_binds)
        except Differentiated:
            raise
        except Refused as refused:
            wire.finished += 1
            title, error = self._title(call.stages, wire.finished), refused.error
            if isinstance(error, PeerError | MismatchError):
                raise type(error)(f"{title}: {error}") from None
            raise located(error, f"{title} on rank {member.rank}") from None
        except BaseException as error:
            raise member.fail(self._title(call.stages, wire.finished + 1), error, call) from None
        wire.finished += 1
        return binding

    @staticmethod
    def _title(stages: Stages, number: int) -> str:
        return f"{call_name(stages)} #{number}"

    def _traced(self, call: Call, bound: Binding | None, only_binds: bool) -> Binding:
        site, channel, name = self.member.site, self.member.channel, call_name(call.stages)
        assert site.timeline
        details: dict[str, Any] = {"call": self._wire.finished + 1, "bytes": 0, "transport": site.host.name}
        start, waited = time.time_ns(), self._wire.waited + channel.waited
        try:
            with gpu_range(name, call.tensors):
                binding = self._agreement.run(call, bound, only_binds)
            details["bytes"] = binding.plan.moved_bytes
            if binding.plan.gpu_loads():
                details["transport"] = (f"{site.host.name}+" if binding.plan.exchanges_on_host else "") + self.gpu.name
            return binding
        except BaseException as error:
            details["error"] = repr(error.error if isinstance(error, Refused) else error)
            raise
        finally:
            details["waited_us"] = round((self._wire.waited + channel.waited - waited) * 1e6)
            site.timeline.record(name, start, time.time_ns(), details)
