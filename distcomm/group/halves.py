"""The program of one side of a point-to-point message, and the steps in which it loads a compiled transfer."""

import json
from collections.abc import Iterator

import numpy as np

from distcomm import _native
from distcomm.engines.passes import Pass
from distcomm.engines.streams import Handoff, current_stream
from distcomm.errors import PeerError
from distcomm.group.agreement import describe
from distcomm.plan.compose import Plan, only_device, place_results
from distcomm.plan.message import message_chunks, message_parts, plain_part
from distcomm.program import Binding, Program
from distcomm.tensors.description import decode, encode
from distcomm.tensors.libraries import load_cupy
from distcomm.tensors.trees import Tree, leaves, map_leaves
from distcomm.tensors.view import HOST


class Half(Program):
    def __init__(self, inputs: Tree, result: Tree, out: Tree, chunk_bytes: int, packing: bool) -> None:
        sources = leaves(inputs)
        results = place_results(result, out, len(sources))
        views = sources + results.views
        plan = Plan(sources, results, only_device(views), [view.device != HOST for view in views] + [False, False])
        plan.aliases = [None] * len(results.views)
        super().__init__(plan)
        parts = message_parts(sources if packing else leaves(result), packing)
        self.nbytes, self._packing, self._chunk_bytes = sum(part.nbytes for part in parts), packing, chunk_bytes
        self.description = describe(tree=encode(inputs)) if packing else b""
        self._buffer_slot = len(views)  # that of the host's scratch memory
        through_buffer = plan.device != HOST and self.nbytes > 0
        chunks = message_chunks(parts, self._buffer_slot, chunk_bytes, packing) if through_buffer else []
        self._passes = [Pass(runs, plan.on_gpu) for runs in chunks]
        self._cargo = None if through_buffer else _native.Cargo(parts, self.description)
        self.weight += len(chunks)

    def _compiled(self) -> _native.Cargo | None:
        return self._cargo

    def loading(self, transfer: _native.Transfer, binding: Binding, handoff: Handoff) -> Iterator[None]:
        """Yields after each load, to be resumed when that has been moved."""
        if self._cargo:
            transfer.load(self._cargo, binding.tensors)
            yield
            return
        # Kernels reach pinned host memory directly.
        with load_cupy().cuda.Device(self.placement.device):
            buffer = np.frombuffer(load_cupy().cuda.alloc_pinned_memory(self._chunk_bytes), np.uint8)
        tensors = binding.tensors.copy()
        tensors.append([buffer])  # there is a slot to move even if the binding has no scratch memory
        tensors.move(self._buffer_slot, buffer.ctypes.data)
        for chunk in self._passes:
            if self._packing:
                self._copy(chunk, tensors, handoff)
            part = plain_part(min(self._chunk_bytes, transfer.unmoved), self._packing)
            transfer.load(_native.Cargo([part], b""), _native.Tensors(None, buffer, None))
            yield
            if not self._packing:
                self._copy(chunk, tensors, handoff)

    def _copy(self, chunk: Pass, tensors: _native.Tensors, handoff: Handoff) -> None:
        with self.placement.entered(handoff):
            chunk.run(tensors, self.locate(tensors.addresses(), current_stream()))


def load_nothing(transfer: _native.Transfer) -> None:
    """A message that cannot be delivered is still taken, so that its sender goes on and later ones keep their order."""
    nowhere = _native.Tensors(None, np.empty(0), None)
    nowhere.move(0, 0)
    transfer.load(_native.Cargo([plain_part(transfer.unmoved, packing=False)], b""), nowhere)


def described_result(description: bytes, peer: int, device: int) -> Tree:
    said = json.loads(description)
    if "error" in said:
        raise PeerError(f"rank {peer} failed with {said['error']}")
    return map_leaves(lambda view: view.result(view.shape, view.offsets), decode(said["tree"], device))
