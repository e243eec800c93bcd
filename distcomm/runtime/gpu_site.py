"""Chooses and opens a group's GPU transport, the first time that a collective has GPU tensors."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import distcomm._native as _native
from distcomm.errors import DistcommError, PeerError
from distcomm.gpu.executor import GpuExchange
from distcomm.gpu.links.ipc import IpcLink
from distcomm.gpu.links.link import Link
from distcomm.gpu.links.mpi import CudaMpiLink
from distcomm.gpu.links.nccl import NcclLink, nccl_available
from distcomm.gpu.links.staged import StagedLink
from distcomm.gpu.program import GpuProgram
from distcomm.gpu.streams import on_device
from distcomm.host.mpi import is_cuda_aware
from distcomm.plan.collectives import Traffic
from distcomm.runtime import members
from distcomm.runtime.sharing import Refused, share, together
from distcomm.runtime.site import Site
from distcomm.tensors.libraries import load_cupy
from distcomm.tensors.view import HOST

_LINKS: dict[str, type[Link]] = {"nccl": NcclLink, "ipc": IpcLink, "mpi": CudaMpiLink, "host": StagedLink}  # best first
_SHARED = "ranks share a GPU, which NCCL refuses"


def obstacles(site: Site, device: int) -> dict[str, str | None]:
    """Why each transport cannot work, or None if it can. A collective call; the answer is the same on all ranks."""
    hosts, channel = site.hosts, site.presence.channel
    host = os.environ.get("NCCL_HOSTID") or hosts.island_of[channel.rank]  # as NCCL tells hosts apart
    gpu = f"{host} {load_cupy().cuda.Device(device).pci_bus_id}"
    chosen = site.settings.gpu_transport == "mpi"
    said = share(channel, gpu=gpu, nccl=nccl_available(), aware=is_cuda_aware(chosen))
    shared = len({fields["gpu"] for fields in said}) < len(said)
    installed = all(fields["nccl"] for fields in said)
    return {
        "nccl": _SHARED if shared else None if installed else "NCCL is not installed",
        "ipc": None if len(hosts.islands) == 1 else f"the ranks are on {len(hosts.islands)} hosts",
        "mpi": None if all(fields["aware"] for fields in said) else "this MPI does not confirm that it is CUDA-aware",
        "host": None,
    }


class GpuSite:
    def __init__(self, site: Site, before_last_note: list[Callable[[], None]]) -> None:
        self._site, self._before_last_note = site, before_last_note
        self.device = HOST
        self.name = ""
        self.link: Link | None = None

    def check_device(self, device: int) -> None:
        if HOST not in (device, self.device) and device != self.device:
            raise ValueError(f"the tensors are on GPU {device}, but this rank uses GPU {self.device} in this group")

    def connect(self, device: int) -> None:
        """Every rank has just been through a header round."""
        wanted, reasons = self._site.settings.gpu_transport, obstacles(self._site, device)
        if wanted != "auto" and reasons[wanted]:
            raise Refused(ValueError(f"gpu_transport {wanted!r} cannot work: {reasons[wanted]}"))
        usable = [wanted] if wanted != "auto" else [name for name in _LINKS if not reasons[name]]
        if wanted == "auto" and self._site.hosts.size == 1:
            usable = ["ipc"]  # there is nobody to start NCCL for
        for name in usable:
            try:
                self.link, self.name, self.device = self._open(_LINKS[name]), name, device
                return
            except Refused:
                if name == usable[-1]:
                    raise

    def add_exchange(self, plan: _native.Plan, program: GpuProgram, traffic: Traffic) -> None:
        if plan.gpu_loads():
            assert self.link
            program.exchange = GpuExchange(plan, traffic, self.link)
            program.attach_to(plan)

    def _open(self, kind: type[Link]) -> Link:
        site, channel = self._site, self._site.presence.channel
        link = kind(channel, site.host.wire, site.settings.ordered, members.abort_at_exit)
        try:
            together(channel, partial(link.connect, together(channel, link.allocate)))
        except Refused as refused:
            link.disconnect()
            share(channel)  # No rank frees its memory before all have stopped using it.
            link.release()
            if not isinstance(refused.error, MemoryError | PeerError):
                refused.error = DistcommError(f"the GPU transport could not be opened: {refused.error}")
            raise
        self._before_last_note.append(self._disconnect)
        return link

    def _disconnect(self) -> None:
        if self.link:
            with on_device(self.device):
                self.link.disconnect()

    def release(self) -> None:
        if self.link:
            with on_device(self.device):
                self.link.release()
            self.link = None


@contextmanager
def gpu_range(name: str, tensors: _native.Tensors) -> Iterator[None]:
    """Shows a call with GPU tensors in NVIDIA's profilers."""
    nvtx = load_cupy().cuda.nvtx if tensors.device != HOST else None
    if nvtx:
        nvtx.RangePush(f"distcomm.{name}")
    try:
        yield
    finally:
        if nvtx:
            nvtx.RangePop()
