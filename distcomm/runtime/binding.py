"""Gives a plan the memory of one call, or of a bound step, and runs it."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import distcomm._native as _native
from distcomm.dtypes import DTYPES
from distcomm.gpu import graphs
from distcomm.gpu.handoff import Handoff
from distcomm.gpu.placement import Placement
from distcomm.gpu.program import GpuProgram
from distcomm.gpu.streams import current_stream
from distcomm.gpu.tables import Addresses
from distcomm.tensors import ties
from distcomm.tensors.gpu_memory import release_finished
from distcomm.tensors.libraries import is_torch, load_cupy
from distcomm.tensors.overlap import Overlap, Tie, check_distinct_elements, settle
from distcomm.tensors.trees import Tree
from distcomm.tensors.view import HOST, View

_DTYPES = list(DTYPES.values())


class Workspace:
    """Memory that a pipeline's intermediate results reuse from call to call. On a GPU, CuPy's pool does that."""

    def __init__(self, keeps_results: bool = False) -> None:
        self._spare: list[Any] = []
        self._keeps_results = keeps_results  # They only feed the next segment, within the group's turn.
        self._results: tuple[_native.Plan, list[Any]] | None = None

    def allocate(self, plan: _native.Plan, tensors: _native.Tensors) -> None:
        if self._results and self._results[0] is plan:
            for array in self._results[1]:
                tensors.append(array)
            return
        plan.allocate(tensors)
        if self._keeps_results and plan.device == HOST:
            self._results = plan, tensors.arrays()[tensors.inputs :]

    def take(self, nbytes: int) -> Any:
        try:
            memory = self._spare.pop()  # This is atomic, so two threads never get the same.
        except IndexError:
            memory = None
        return memory if memory is not None and len(memory) >= nbytes else np.empty(nbytes, np.uint8)

    def give_back(self, memory: Any) -> None:
        self._spare.append(memory)


class _Backup(NamedTuple):
    """A copy of an input that an output overlaps. It is made first, and read in the input's place."""

    target: int
    source: int
    nbytes: int
    on_gpu: bool


class Binding:
    """Making one does whatever can fail on this rank alone. The given `tensors` stay as they are, for another try."""

    gpu: GpuProgram | None = None
    addresses: Addresses | None = None  # as the GPU's kernels read them
    trusted_ties: Sequence[Tie] = ()  # This rank's inputs are tied alike, and the second result is skipped.
    compared_ties: Sequence[Tie] = ()
    _backups: Sequence[_Backup] = ()
    _scratch: Any = None

    def __init__(
        self,
        plan: _native.Plan,
        tensors: _native.Tensors,
        workspace: Workspace | None = None,
        handoff: Handoff | None = None,
        trusts_ties: bool = False,
    ) -> None:
        """`trusts_ties` says that equal inputs give equal results."""
        self.plan, self.tensors, self._workspace = plan, tensors.copy(), workspace
        if plan.device == HOST:
            self._fill_slots(trusts_ties)
            return
        gpu: GpuProgram | None = plan.gpu_program
        placement = gpu.placement if gpu else Placement(plan.device, plan.gpu_has_cupy, plan.gpu_has_torch)
        with placement.entered(handoff, allocates=plan.allocates):
            if not gpu:
                gpu = GpuProgram(plan, placement)
                gpu.attach_to(plan)
            release_finished()
            self._fill_slots(trusts_ties)
            self.gpu, self.addresses = gpu, gpu.locate(self.tensors.addresses(), current_stream())

    def _fill_slots(self, trusts_ties: bool) -> None:
        plan, tensors, suspects = self.plan, self.tensors, None
        if not plan.allocates:
            suspects = plan.suspects(tensors)
        elif self._workspace:
            self._workspace.allocate(plan, tensors)
        else:
            plan.allocate(tensors)
        if not (suspects or plan.needs_python):
            return
        for slot in plan.tangled_outputs:
            check_distinct_elements(self.views()[slot])
        host_bytes, gpu_bytes = plan.scratch
        self._scratch = (self._workspace or Workspace()).take(host_bytes)
        tensors.append(self._scratch)
        tensors.append(_empty(gpu_bytes, on_gpu=gpu_bytes > 0))
        for slot in plan.zeroed:
            array = tensors.array(slot)
            if isinstance(array, np.ndarray):
                array[...] = np.zeros((), array.dtype)  # A plain 0 would become "0" in a string.
            else:
                array.zero_() if is_torch(array) else array.fill(0)
        if suspects:
            self._separate(settle(suspects, self.views(), tensors), trusts_ties)
        for slot, dtype in plan.conversions:
            self._point(slot, tensors.array(slot).astype(_DTYPES[dtype].numpy))

    def views(self) -> list[View]:
        """Those of the inputs and of `out`, by slot."""
        if self.plan.views is None:
            self.plan.views = self.tensors.views()
        return self.plan.views

    def _separate(self, overlap: Overlap, trusts_ties: bool) -> None:
        """Sees to it that no output is written over an input that is still needed, or over another output."""
        tensors, repeated = self.tensors, None
        if trusts_ties:
            repeated = ties.repeated_inputs(overlap.ties, self.views()[: tensors.inputs], tensors)
        if repeated is None:
            self.compared_ties = overlap.ties
            for tie in overlap.ties:
                self._relocate(tie.second)
        else:
            self.trusted_ties = overlap.ties
            for tie in overlap.ties:
                tensors.move(tie.second.slot, 0)
        # A repeated input only feeds a result that is skipped, so it does not matter what happens to it.
        self._backups = [self._relocate(view) for view in overlap.copied if view not in (repeated or ())]

    def _relocate(self, view: View) -> _Backup:
        """Points a tensor's slot at new memory with the same strides, and gives the copy that would fill that."""
        (begin, end), on_gpu = view.span(), view.device != HOST
        source = self.tensors.address(view.slot) + begin
        self._point(view.slot, _empty(end - begin, on_gpu), -begin)
        return _Backup(self.tensors.address(-1), source, end - begin, on_gpu)

    def _point(self, slot: int, array: Any, offset: int = 0) -> None:
        self.tensors.append(array)
        self.tensors.move(slot, self.tensors.address(-1) + offset)

    @property
    def is_plain(self) -> bool:
        """Whether the plan's own passes and its exchange are all that there is to run."""
        plan = self.plan
        return not (self._backups or self.trusted_ties or self.compared_ties or plan.may_overflow or plan.needs_finish)

    def is_captured(self, handoff: Handoff | None) -> bool:
        """Whether a CUDA graph would record the call, in the place of running it."""
        return self.gpu is not None and self.gpu.placement.is_captured(handoff)

    def check_capturable(self) -> None:
        assert self.gpu
        if self.gpu.uses_host:
            raise ValueError("a CUDA graph cannot capture a call that also has host tensors or Python numbers")
        if self.compared_ties:
            names = f"{self.compared_ties[0].first.name} and {self.compared_ties[0].second.name}"
            raise ValueError(f"{names} are the same memory, and a CUDA graph cannot capture the comparing of them")

    def run(self, wire: _native.Wire | None, handoff: Handoff | None) -> bool:
        """False if the other ranks do not agree. `out` is untouched then."""
        if not self.gpu:
            self._back_up()
            return self.plan.run_on_host(wire, self.tensors)
        with self.gpu.placement.entered(handoff):
            self._back_up()
            return self._run_on_gpu(self.gpu, wire, handoff)

    def _run_on_gpu(self, gpu: GpuProgram, wire: _native.Wire | None, handoff: Handoff | None) -> bool:
        plan, tensors, addresses, stream = self.plan, self.tensors, self.addresses, current_stream()
        assert addresses
        if capture := graphs.capture_of(stream):
            # PyTorch's graphs see to its tensors themselves, and reuse their memory within a graph.
            capture.keep(gpu, addresses, *(array for array in tensors.arrays() if not is_torch(array)))
        else:
            graphs.release_ended()
        if gpu.is_identity and plan.is_in_place(tensors):
            return plan.run_on_host(wire, tensors, True)
        try:
            if gpu.link:
                gpu.prepare(plan)
                return gpu.run_exchange(addresses, stream, capture) and plan.run_on_host(wire, tensors, True)
            if agreed := plan.run_on_host(wire, tensors):
                gpu.run_passes(addresses, stream, capture)
            return agreed
        finally:
            if handoff:
                handoff.hold(tensors, plan.moved_bytes)
            elif wire and not capture:
                gpu.guard(tensors, stream)

    def _back_up(self) -> None:
        for target, source, nbytes, on_gpu in self._backups:
            if on_gpu:
                runtime = load_cupy().cuda.runtime
                runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDeviceToDevice, current_stream())
            else:
                ctypes.memmove(target, source, nbytes)

    def compare_ties(self, handoff: Handoff | None) -> None:
        if self.gpu:
            with self.gpu.placement.entered(handoff):
                ties.compare(self.compared_ties, self.tensors)
        else:
            ties.compare(self.compared_ties, self.tensors)

    def finish(self, out: Tree) -> Tree:
        """What the call returns."""
        if self._workspace and self._scratch is not None:
            self._workspace.give_back(self._scratch)
        return self.plan.finish(self.tensors, out)


def _empty(nbytes: int, on_gpu: bool) -> Any:
    return (load_cupy() if on_gpu else np).empty(nbytes, np.uint8)
