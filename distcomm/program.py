"""A plan compiled for the engines."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from distcomm import _native
from distcomm.engines import cuda
from distcomm.engines.passes import Pass
from distcomm.engines.streams import Placement, current_stream
from distcomm.plan.compose import Plan
from distcomm.plan.runs import Run
from distcomm.tensors.libraries import load_cupy
from distcomm.tensors.overlap import settle
from distcomm.tensors.results import GivenResults, NewResults
from distcomm.tensors.trees import Tree
from distcomm.tensors.view import HOST, View

_MAX_PLACEMENTS = 8

GpuJob = Callable[[bytes], bool | None]  # as native/replay.h describes


class Workspace:
    """Memory that a pipeline's intermediate results reuse from call to call. On a GPU, CuPy's pool does that."""

    def __init__(self, keeps_results: bool = False) -> None:
        self._spare: list[Any] = []
        self.keeps_results = keeps_results  # they only feed the next segment, within the group's turn
        self._results: tuple[NewResults, list[Any]] | None = None

    def allocate(self, results: NewResults) -> list[Any]:
        if not self.keeps_results or any(view.device != HOST for view in results.views):
            return results.allocate()
        if not self._results or self._results[0] is not results:
            self._results = results, results.allocate()
        return self._results[1]

    def take(self, nbytes: int) -> Any:
        try:
            memory = self._spare.pop()  # atomic, so two threads never get the same
        except IndexError:
            memory = None
        return memory if memory is not None and len(memory) >= nbytes else np.empty(nbytes, np.uint8)

    def give_back(self, memory: Any) -> None:
        self._spare.append(memory)


class Binding:
    """A program's slots, filled for one call or for a bound step."""

    __slots__ = ("addresses", "result", "safeguards", "scratch", "tensors")

    def __init__(self, tensors: _native.Tensors, result: Tree) -> None:
        self.tensors = tensors
        self.result = result  # `out`, or the list of new arrays
        self.safeguards: Pass | None = None
        self.scratch: Any = None
        self.addresses: cuda.Addresses | None = None


class Program:
    """Everything but the exchange, which a subclass adds."""

    def __init__(self, plan: Plan) -> None:
        self._views = plan.inputs + plan.results.views
        self._inputs, self._on_gpu, self._scratch = len(plan.inputs), plan.on_gpu, plan.scratch
        self._results, self.needs_no_finish = plan.results, plan.results.plain
        self._before = [Pass(runs, plan.on_gpu) for runs in plan.before]
        self._after = [Pass(runs, plan.on_gpu) for runs in plan.after]
        self._check = _native.OverlapCheck(plan.aliases)
        self._residents: tuple[cuda.Addresses, ...] = ()
        self.placement = Placement(plan.device, {view.library for view in self._views if view.device != HOST})
        self.weight = len(self._views) + sum(len(view.offsets) // 4 for view in self._views if view.offsets is not None)

    def _compiled(self) -> _native.CopyTable | _native.SumTable | _native.Exchange | _native.Cargo | None:
        """The one compiled call that does all the work, if there is such."""
        return self._after[0].host if len(self._after) == 1 else None

    def _on_gpu_alone(self, bound: cuda.Addresses | None) -> GpuJob | None:
        """The one function that does all the work on the GPU, if there is such."""
        table = self._after[0].gpu if len(self._after) == 1 and not self._after[0].host else None
        if table and len(self._views) <= _native.FEW_ADDRESSES and not (bound and table.written):
            return partial(table.repeat, self.placement.stream)
        return partial(self._gpu_job, table.run, bound) if table else None

    def _gpu_job(
        self, run: Callable[[cuda.Addresses, int], bool | None], bound: cuda.Addresses | None, packed: bytes
    ) -> bool | None:
        stream = self.placement.stream()
        if stream is None:
            return None
        try:
            addresses = bound or self.locate(packed, stream)
        except MemoryError:  # `bind` meets it again, and tells the other ranks
            return None
        return run(addresses, stream)

    def _allocate_on_gpu(self, results: NewResults) -> list[Any] | None:
        return None if self.placement.stream() is None else results.allocate()

    def shortcut(self, bound: cuda.Addresses | None = None) -> _native.Shortcut | None:
        on_gpu, results = self.placement.device != HOST, self._results
        job = self._on_gpu_alone(bound) if on_gpu else self._compiled()
        if self._before or any(self._scratch) or not job:
            return None
        if isinstance(results, NewResults):
            allocate = partial(self._allocate_on_gpu, results) if on_gpu else results.allocate
            return _native.Shortcut(self._check, job, allocate, results.finish)
        return _native.Shortcut(self._check, job, None, None if results.plain else results.finish)

    def bind(self, tensors: _native.Tensors, out: Tree, workspace: Workspace | None = None) -> Binding:
        """Does whatever can fail on this rank alone. `tensors` stays as it is, for another attempt."""
        binding, results = Binding(tensors, out), self._results
        suspects = None
        if isinstance(results, GivenResults):
            suspects = self._check.suspects(tensors)
        else:
            binding.result = workspace.allocate(results) if workspace else results.allocate()
            binding.tensors = tensors.copy()
            binding.tensors.append(binding.result)
        if suspects or self._scratch[0] or self._scratch[1]:
            binding.tensors = binding.tensors.copy()
            binding.scratch = (workspace or Workspace()).take(self._scratch[0])
            binding.tensors.append([binding.scratch, _empty(self._scratch[1], on_gpu=self._scratch[1] > 0)])
        if suspects:
            copied, skipped = settle(suspects, self._views, self._inputs, tensors)
            for slot in skipped:
                binding.tensors.move(slot, 0)
            binding.safeguards = self._safeguard(copied, binding.tensors) if copied else None
        if self.placement.device != HOST:
            binding.addresses = self.locate(binding.tensors.addresses(), current_stream())
        return binding

    def locate(self, packed: bytes, stream: int) -> cuda.Addresses:
        """A training loop passes the same buffers again and again, so the last few long lists stay on the GPU."""
        for addresses in self._residents:
            if addresses.packed == packed:
                return addresses
        addresses = cuda.Addresses(packed)
        if addresses.many:
            addresses.many.on(stream)
            self._residents = (addresses, *self._residents[: _MAX_PLACEMENTS - 1])
        return addresses

    def _safeguard(self, inputs: list[View], tensors: _native.Tensors) -> Pass:
        """Points each input's slot at a copy with the same strides, and gives the pass that makes those copies."""
        runs, on_gpu = [], list(self._on_gpu)
        for view in inputs:
            begin, end = view.span()
            original, copy = len(on_gpu), len(on_gpu) + 1
            tensors.append([tensors.array(view.slot), _empty(end - begin, view.device != HOST)])
            tensors.move(view.slot, tensors.address(copy) - begin)
            on_gpu += [view.device != HOST] * 2
            runs.append(Run(original, copy, begin, 0, 1, 1, ((end - begin, 1, 1),)))
        return Pass(runs, on_gpu)

    def pin(self, binding: Binding) -> None:
        """Uploads all that the binding needs on the GPU, so that running it is only launches, on any stream."""
        if binding.addresses:
            with self.placement.entered():
                if binding.addresses.many:
                    binding.addresses.many.pin(current_stream())
                for each in (*self._before, *self._after, binding.safeguards):
                    if each and each.gpu:
                        each.gpu.pin(binding.addresses, current_stream())

    def exchange(self, binding: Binding) -> bool:
        return True

    def run(self, binding: Binding) -> bool:
        """False if the other ranks do not agree; `out` is untouched then."""
        tensors, addresses = binding.tensors, binding.addresses
        if binding.safeguards:
            binding.safeguards.run(tensors, addresses)
        for each in self._before:
            each.run(tensors, addresses)
        if not self.exchange(binding):
            return False
        for each in self._after:
            each.run(tensors, addresses)
        return True

    def finish(self, binding: Binding, workspace: Workspace | None = None) -> Tree:
        if workspace and binding.scratch is not None:
            workspace.give_back(binding.scratch)
        return self._results.finish(binding.tensors, binding.result)


def _empty(nbytes: int, on_gpu: bool) -> Any:
    return (load_cupy() if on_gpu else np).empty(nbytes, np.uint8)
