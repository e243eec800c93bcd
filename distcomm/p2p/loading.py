"""Gives a compiled transfer the memory of its message. Each generator here is resumed when its load has been moved."""

from collections.abc import Iterator

import numpy as np

import distcomm._native as _native
from distcomm.gpu.handoff import Handoff
from distcomm.gpu.program import GpuProgram
from distcomm.gpu.streams import current_stream, on_device
from distcomm.gpu.tables import table_of
from distcomm.p2p.polling import Waiting, until
from distcomm.runtime.binding import Binding
from distcomm.schedules.steps import INPUT
from distcomm.tensors import results
from distcomm.tensors.libraries import load_cupy


def loading(
    transfer: _native.Transfer, binding: Binding, handoff: Handoff, chunk_bytes: int, sends: bool
) -> Waiting[None]:
    if payload := binding.plan.payload:
        transfer.load(payload, binding.tensors)
        yield None
    else:
        assert binding.gpu
        yield from until(handoff.is_reached, for_peer=False)
        yield from _through_pinned_memory(transfer, binding, binding.gpu, handoff, chunk_bytes, sends)


def _through_pinned_memory(
    transfer: _native.Transfer, binding: Binding, gpu: GpuProgram, handoff: Handoff, chunk_bytes: int, sends: bool
) -> Iterator[None]:
    """A message with GPU tensors goes chunk by chunk through one buffer, which kernels can reach directly."""
    plan, tensors = binding.plan, binding.tensors.copy()
    if not gpu.chunks:
        (batch,) = plan.gpu_batches(1, False, [INPUT], chunk_bytes)
        rounds = range(batch.rounds)
        passes = [plan.chunk_pass(batch, at, 0, 0, batch.count(at, 0), sends, plan.slots, 0) for at in rounds]
        with on_device(plan.device):
            gpu.chunks = [(each, table_of(each)) for each in passes]
    with on_device(plan.device):
        buffer = np.frombuffer(load_cupy().cuda.alloc_pinned_memory(chunk_bytes), np.uint8)
    tensors.append(buffer)  # There is then a slot to move, even if the binding has no scratch memory.
    tensors.move(plan.slots, buffer.ctypes.data)

    def copy(chunk: int) -> None:
        on_host, table = gpu.chunks[chunk]
        on_host.run_on_host(tensors)
        if table:
            with gpu.placement.entered(handoff):
                table.run(gpu.locate(tensors.addresses(), current_stream()), current_stream())
                load_cupy().cuda.get_current_stream().synchronize()  # The host uses the buffer next.

    for chunk in range(len(gpu.chunks)):
        if sends:
            copy(chunk)
        transfer.load(_native.Payload(min(chunk_bytes, transfer.unmoved)), _native.Tensors(None, buffer, None))
        yield
        if not sends:
            copy(chunk)


def load_bytes(transfer: _native.Transfer, address: int = 0) -> None:
    """Loads a whole message as plain bytes. One that only reports its sender's error has none, and needs no address."""
    memory = _native.Tensors(None, np.empty(0), None)
    memory.move(0, address)
    transfer.load(_native.Payload(transfer.unmoved), memory)


def buffering(transfer: _native.Transfer) -> Iterator[None]:
    """Takes in a message that may have to be put back, if there is room for it. Its sender can then go on."""
    if transfer.nbytes <= results.HOST_MEMORY // 2 and (room := transfer.make_room()):
        load_bytes(transfer, room)
        yield
    transfer.rewind()
