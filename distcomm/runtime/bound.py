"""A bound step is a plan with its addresses kept, for each segment of a pipeline."""

import distcomm._native as _native
from distcomm.gpu.program import Launch
from distcomm.gpu.streams import cupy_stream, current_stream
from distcomm.plan.recipes import Stages
from distcomm.runtime import local
from distcomm.runtime.call import Call
from distcomm.runtime.calls import Calls
from distcomm.runtime.work import Work, failed_work, finished_work, local_worker
from distcomm.tensors.gpu_memory import keep
from distcomm.tensors.libraries import is_number, is_torch, mark_written
from distcomm.tensors.trees import Tree, leaves, snapshot


def _place(tensors: _native.Tensors) -> tuple[bytes, bytes]:
    return tensors.signature, tensors.placement


class BoundSegment:
    def __init__(self, stages: Stages, x: Tree, out: Tree, calls: Calls | None) -> None:
        self.given, self._calls, self.recipes = x, calls, calls.recipes if calls else local.recipes
        call = self.call = self.recipes.read(stages, x, out)
        if calls:
            self.binding = calls.member.now(lambda: calls.agree_and_run(call, only_binds=True))
        else:
            self.binding = local.bind(call)
        binding, gpu = self.binding, self.binding.gpu
        if gpu and binding.addresses:
            with gpu.placement.entered():
                gpu.pin(binding.addresses)
        self._x, self._out = snapshot(x), snapshot(out)
        self.result = binding.finish(None) if out is None else out
        # The caller can move the storage of a PyTorch result, and autograd must hear of each write to it.
        results = binding.tensors.arrays()[binding.tensors.inputs : binding.plan.slots] if out is None else []
        self._own_torch = [array for array in results if is_torch(array)]
        self._own_place = _place(_native.Tensors(None, None, self._own_torch))
        self._watched = call.tensors.movable or bool(self._own_torch)
        self._reusable = None if out is not None or any(map(is_number, leaves(self.result))) else snapshot(self.result)
        self.needs_python = self._watched or not binding.is_plain
        self._streams = {gpu.placement.stream()} - {None} if gpu else set()

    def follow_stream(self) -> None:
        """The step's memory was allocated for the stream that it was bound on, and may now be used on another."""
        assert self.binding.gpu
        placement = self.binding.gpu.placement
        if placement.stream() not in self._streams:
            with placement.entered():
                if (stream := current_stream()) not in self._streams:
                    self._streams.add(stream)
                    keep(self.binding, after=self, device=placement.device, stream=cupy_stream(stream))

    def read(self, x: Tree, later: bool) -> Call:
        """The bound call, unless a tensor has since been moved, resized or given other offsets."""
        call = self.call
        if x is not self.given or self._watched:
            x = self._x if x is self.given else x
            fresh = self.recipes.read(call.stages, x, self._out, later=later)._replace(out=call.out)
            if isinstance(fresh.recipe, Exception) or fresh.tensors.signature != call.tensors.signature:
                return fresh
            own_moved = self._own_torch and _place(_native.Tensors(None, None, self._own_torch)) != self._own_place
            if own_moved or fresh.tensors.placement != call.tensors.placement:
                if self._reusable is None:
                    return fresh
                return self.recipes.read(call.stages, x, self._reusable, later=later)._replace(out=self.result)
        return call._replace(handoff=self.recipes.handoff(call.tensors)) if later else call

    def run(self, call: Call) -> Tree:
        binding = self.binding
        if call.tensors is not self.call.tensors:
            return self._calls.perform(call) if self._calls else local.perform(call)
        if self._calls:
            binding = self._calls.agree_and_run(call, binding)
        else:
            local.run(call, binding)
        if self._own_torch:
            mark_written(self._own_torch)
        return self.result if binding is self.binding and not binding.plan.needs_finish else binding.finish(call.out)


class Bound:
    def __init__(self, segments: list[BoundSegment], calls: Calls | None) -> None:
        self._segments, self._calls = segments, calls
        self._first = first = segments[0]
        self._plan, self._tensors = first.binding.plan, first.binding.tensors
        self._step = (calls.attempt if calls else local.attempt).step
        self._is_simple = len(segments) == 1 and not first.needs_python
        self._gpu_launch: Launch | None = None
        self._on_gpu = [segment for segment in segments if segment.binding.gpu]

    def _try(self, async_op: bool) -> bool:
        """Whether the first attempt has run the step."""
        binding = self._first.binding
        if binding.gpu:
            self._gpu_launch = self._gpu_launch or binding.gpu.launcher(binding.addresses)
            if not self._gpu_launch:
                return False
        try:
            return self._step(self._plan, self._tensors, self._gpu_launch, async_op)
        except BaseException as error:
            raise (self._calls.attempt_failed(self._first.call.stages, error, self) if self._calls else error) from None

    def now(self) -> Tree:
        first = self._first
        for segment in self._on_gpu:
            segment.follow_stream()
        if self._is_simple and self._try(False):
            return first.result
        call = first.read(first.given, later=False)
        return self._calls.member.now(lambda: self._run(call)) if self._calls else first.run(call)

    def later(self) -> Work:
        for segment in self._on_gpu:
            segment.follow_stream()
        if self._is_simple and self._calls:
            self._calls.member.check_threads()
            try:
                if self._try(True):
                    return finished_work(self._first.result)
            except BaseException as error:
                return failed_work(error)
        call = self._first.read(self._first.given, later=True)
        if self._segments[1:]:  # The last one's `out` may be of another library.
            readings = call.tensors, self._segments[-1].call.tensors
            call = call._replace(handoff=self._first.recipes.handoff(*readings))
        return (self._calls.member.later if self._calls else local_worker.submit)(lambda: self._run(call), call.handoff)

    def _run(self, call: Call) -> Tree:
        if self._calls and self._segments[1:]:
            return self._calls.in_a_row(lambda: self._run_all(call))
        return self._first.run(call)

    def _run_all(self, call: Call) -> Tree:
        tree = self._first.run(call)
        for segment in self._segments[1:]:
            tree = segment.run(segment.read(tree, later=False)._replace(handoff=call.handoff))
        return tree
