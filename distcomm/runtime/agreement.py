"""Brings all ranks to the same plan for a collective, and runs it.

Two kinds of round take turns. In a header round each rank posts the digest of its plan, or 0 if it has none. If all
post the same, the call runs. If not, a description round follows, in which each rank says what it was asked to do or
why it cannot. If any rank has failed, all raise. Otherwise each plans for what it has heard, and they try again.
"""

import distcomm._native as _native
from distcomm.errors import MismatchError, name_ranks, raised_by_handler
from distcomm.gpu.streams import current_device
from distcomm.plan.folds import check_fits
from distcomm.plan.recipes import call_name
from distcomm.plan.reports import disagreement
from distcomm.plan.resharding import Survey, lower_tree
from distcomm.runtime.binding import Binding
from distcomm.runtime.call import Call, Differentiated, Gradients, without_frames
from distcomm.runtime.gpu_site import GpuSite
from distcomm.runtime.sharing import Refused, peer_error, quoted, share, together
from distcomm.runtime.site import Site
from distcomm.tensors.ties import digest_with_ties
from distcomm.tensors.view import HOST

_REFUSAL = 0  # in the place of a digest
# These notes go with a description. They are no part of the digest, so that a bound step matches an ordinary call.
_ONLY_BINDS, _DOUBTS_TIES, _RECORDS_GRADIENTS, _IS_CAPTURED = 1, 2, 4, 8


def describe_failure(error: BaseException) -> bytes:
    return _native.describe_failure(str(quoted(error)).encode(errors="backslashreplace"))


class Agreement:
    def __init__(self, site: Site, planner: _native.Planner, gpu: GpuSite, all_gather: _native.Schedules) -> None:
        self._channel, self._wire, self._planner, self._gpu = site.presence.channel, site.host.wire, planner, gpu
        self._host_of = [site.hosts.island_of[rank] for rank in range(site.hosts.size)]
        self._round = _native.DescriptionRound(self._wire, self._channel.rank, self._channel.size, all_gather)

    def run(self, call: Call, bound: Binding | None, only_binds: bool) -> Binding:
        """Raises Refused if the call fails with the ranks in step. After other errors they are not."""
        wire, recipe = self._wire, call.recipe
        heard, notes, compares_ties = None, _ONLY_BINDS if only_binds else 0, False
        if call.gradients is Gradients.RECORDED:
            notes |= _RECORDS_GRADIENTS
        must_be_heard = bool(notes)
        recorders: list[int] = []
        capturers: list[int] = []
        while True:
            # The call's first attempt may have been through a header round already.
            if not (wire.refused or isinstance(recipe, Exception)) and (heard or not must_be_heard):
                try:
                    binding = self._bind(call, recipe, bound, heard, compares_ties)
                    captured = bool(binding and not only_binds and binding.is_captured(call.handoff))
                    if binding and captured:
                        binding.check_capturable()
                except Exception as error:
                    binding = None
                    # Without descriptions the plan was a guess, and its error may be one of the guess alone.
                    if heard or raised_by_handler(error):
                        recipe = without_frames(error)
                if binding and recorders:  # The plan has shown that the calls match otherwise.
                    if call.gradients is Gradients.RESTARTS:
                        raise Differentiated
                    found = f"a tensor requires grad on {name_ranks(recorders)}"
                    recipe = ValueError(f"{found}, but here the call has `out=`, is async or is bound")
                elif binding and captured and not notes & _IS_CAPTURED:
                    notes |= _IS_CAPTURED
                elif binding and capturers and not captured:
                    recipe = MismatchError(f"a CUDA graph captures it on {name_ranks(capturers)}, but not here")
                elif binding and not (only_binds or compares_ties or self._ties_are_trusted(binding)):
                    notes |= _DOUBTS_TIES
                elif binding and self._run(call, binding, only_binds, compares_ties, captured):
                    return binding
            if not wire.refused:
                wire.agree(_REFUSAL)
            heard = self._describe(call, recipe, notes)
            if any(heard.notes):
                compares_ties = any(note & _DOUBTS_TIES for note in heard.notes)
                recorders = [rank for rank, note in enumerate(heard.notes) if note & ~notes & _RECORDS_GRADIENTS]
                capturers = [rank for rank, note in enumerate(heard.notes) if note & _IS_CAPTURED]
                recipe = _unless_some_only_bind(heard.notes) or recipe

    def _describe(self, call: Call, recipe: _native.Recipe | Exception, notes: int) -> _native.Heard:
        failure = recipe if isinstance(recipe, Exception) else None
        if not isinstance(recipe, Exception):
            try:
                description = self._planner.describe(recipe, call.tensors)
            except Exception as error:
                failure = without_frames(error)
        heard = self._round.run(describe_failure(failure) if failure else description, notes)
        if failed := heard.failed:
            if not failure and self._channel.rank in failed:
                failure = MemoryError("there is no memory for the ranks' descriptions of the call")
            raise Refused(failure or peer_error(failed, heard.failure.decode()))
        return heard

    def _bind(
        self,
        call: Call,
        recipe: _native.Recipe,
        bound: Binding | None,
        heard: _native.Heard | None,
        compares_ties: bool,
    ) -> Binding | None:
        """None if the ranks are probably not alike, so that a guess is not worth trying."""
        if heard:
            device = self._device(call) if heard.has_gpu_tensors else HOST
            survey = self._planner.survey(recipe, call.tensors, heard, device)
            boxes = survey and lower_tree(Survey(*survey), self._channel.rank, self._host_of)
            plan: _native.Plan | None = self._planner.confirmed(recipe, call.tensors, heard, device, boxes or ())
        else:
            plan = bound.plan if bound else self._planner.expected(call.tensors, recipe)
        if not plan:
            return None
        if bound and plan.digest == bound.plan.digest and not (compares_ties and bound.trusted_ties):
            return bound
        self._gpu.check_device(plan.device)
        return Binding(plan, call.tensors, call.workspace, call.handoff, recipe.written.leafwise and not compares_ties)

    def _device(self, call: Call) -> int:
        """The GPU for the other ranks' tensors, which this rank takes part on even if it has none of its own."""
        for device in (call.tensors.device, self._gpu.device):
            if device != HOST:
                return device
        return call.handoff.device if call.handoff else current_device()

    def _ties_are_trusted(self, binding: Binding) -> bool:
        """Tied outputs get equal results if every rank has the same inputs tied, which a header round shows."""
        if binding.trusted_ties:
            return self._wire.agree(digest_with_ties(binding.plan.digest, binding.trusted_ties))
        return not binding.compared_ties

    def _run(self, call: Call, binding: Binding, only_binds: bool, compares_ties: bool, captured: bool) -> bool:
        """False if the other ranks do not agree."""
        plan, wire = binding.plan, self._wire
        opens_link = binding.gpu and not self._gpu.link and plan.gpu_loads()
        # What follows this round can fail on all ranks together, so they must be known to be in the same call.
        if (only_binds or opens_link or captured or plan.may_overflow) and not wire.agree(plan.digest):
            return False
        if opens_link:
            self._gpu.connect(plan.device)
        if only_binds:
            return True
        if captured:
            self._gpu.admit_capture(binding, call.handoff)
        if plan.may_overflow:
            self._check_ints(call, binding)
        try:
            if binding.gpu and not binding.gpu.link and plan.gpu_loads():
                self._gpu.add_exchange(call_name(call.stages), plan, binding.gpu, call.traffic)
            agreed = binding.run(wire, call.handoff)
        except BaseException:
            self._channel.unfinished.append(binding)  # MPI or a stream may still be writing its new results.
            raise
        if agreed and compares_ties:
            together(self._channel, lambda: binding.compare_ties(call.handoff))
        return agreed

    def _check_ints(self, call: Call, binding: Binding) -> None:
        slots, fold = binding.plan.may_overflow, call.traffic.step.fold
        assert fold
        said = share(self._channel, ints=[int(binding.tensors.array(slot)) for slot in slots])
        try:
            for at, slot in enumerate(slots):
                check_fits(binding.views()[slot].name, [fields["ints"][at] for fields in said], fold.name)
        except OverflowError as error:
            raise Refused(error) from None


def _unless_some_only_bind(notes: list[int]) -> Exception | None:
    binds = [bool(note & _ONLY_BINDS) for note in notes]
    if all(binds) or not any(binds):
        return None
    return disagreement("the call", binds.index(True), "Pipeline.bind", binds.index(False), "a collective")
