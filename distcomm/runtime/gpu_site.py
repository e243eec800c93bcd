"""Chooses and opens a group's GPU transport, the first time that a collective or a message has GPU tensors."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from typing import Any

import distcomm._native as _native
from distcomm.errors import DistcommError, PeerError
from distcomm.gpu.executor import collective_course
from distcomm.gpu.graphs import capture_of
from distcomm.gpu.handoff import Handoff
from distcomm.gpu.links.enqueued import EnqueuedLink
from distcomm.gpu.links.ipc import IpcLink
from distcomm.gpu.links.link import Context, Link
from distcomm.gpu.links.mpi import CudaMpiLink
from distcomm.gpu.links.nccl import NcclLink, nccl_available
from distcomm.gpu.links.staged import StagedLink
from distcomm.gpu.program import GpuProgram
from distcomm.gpu.queue_lock import QueueLock
from distcomm.gpu.streams import GROUP_STREAMS, current_stream, on_device
from distcomm.host.mpi import is_cuda_aware, poll
from distcomm.plan.collectives import Traffic
from distcomm.runtime import members
from distcomm.runtime.binding import Binding
from distcomm.runtime.gpu_watchdog import Watch
from distcomm.runtime.member import Member
from distcomm.runtime.sharing import Refused, share, together
from distcomm.runtime.site import Site
from distcomm.tensors import driver
from distcomm.tensors.libraries import load_cupy
from distcomm.tensors.view import HOST

_LINKS: dict[str, type[Link]] = {"nccl": NcclLink, "ipc": IpcLink, "mpi": CudaMpiLink, "host": StagedLink}  # best first
_SHARED = "ranks share a GPU, which NCCL refuses"
_side_streams = cycle(range(GROUP_STREAMS))


def equipment(site: Site, device: int) -> dict[str, Any]:
    """What the choice of a transport needs to know of this rank, as JSON values."""
    rank = site.presence.channel.rank
    host = os.environ.get("NCCL_HOSTID") or site.hosts.island_of[rank]  # NCCL tells hosts apart in this way.
    gpu = f"{host} {load_cupy().cuda.Device(device).pci_bus_id}"
    return {"gpu": gpu, "nccl": nccl_available(), "aware": is_cuda_aware(site.settings.gpu_transport == "mpi")}


def _obstacles_between(site: Site, said: Sequence[Any]) -> dict[str, str | None]:
    hosts = len(site.hosts.islands)
    shared = len({fields["gpu"] for fields in said}) < len(said)
    installed = all(fields["nccl"] for fields in said)
    return {
        "nccl": _SHARED if shared else None if installed else "NCCL is not installed",
        "ipc": None if hosts == 1 else f"the ranks are on {hosts} hosts",
        "mpi": None if all(fields["aware"] for fields in said) else "this MPI does not confirm that it is CUDA-aware",
        "host": None,
    }


def obstacles(site: Site, device: int) -> dict[str, str | None]:
    """Why each transport cannot work, or None if it can. A collective call; the answer is the same on all ranks."""
    return _obstacles_between(site, share(site.presence.channel, **equipment(site, device)))


class GpuSite:
    def __init__(self, member: Member) -> None:
        self._member, self._site = member, member.site
        self.device = HOST
        self.name = ""  # of the collectives' transport, once there is one
        self.link: Link | None = None
        self.trusts_streams = False  # as in gpu/handoff.py
        self._links: dict[str, Link] = {}  # Messages may have opened one before the first collective.
        self._watches: dict[str, Watch] = {}
        self.side_stream = next(_side_streams)

    def handoff(self, *readings: _native.Tensors) -> Handoff:
        return Handoff(*readings, side=self.side_stream, trusts_streams=self.trusts_streams)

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
            usable = ["ipc"]  # There is nobody to start NCCL for.
        with on_device(device), driver.relaxed():
            QueueLock().run_with_all(
                self._member.wire, self._site.presence.timeout, self._connect_first, usable, device
            )

    def _connect_first(self, usable: list[str], device: int) -> None:
        for name in usable:
            try:
                self.link, self.name = self._connect_all(name, device), name
                return
            except Refused:
                if name == usable[-1]:
                    raise

    def _connect_all(self, name: str, device: int) -> Link:
        channel = self._member.channel
        everyone = tuple(range(channel.size))
        try:
            offers = together(channel, lambda: self.open(name, device).offer(everyone))
            together(channel, partial(self._links[name].connect, everyone, offers))
        except Refused as refused:
            poll(self._is_idle, lambda *_: None)  # The watchdog bounds this wait.
            self._disconnect(name)
            share(channel)  # No rank frees its memory before all have stopped using it.
            if name in self._links:
                self._links.pop(name).release()
            if not isinstance(refused.error, MemoryError | PeerError):
                refused.error = DistcommError(f"the GPU transport could not be opened: {refused.error}")
            raise
        return self._links[name]

    def open(self, name: str, device: int) -> Link:
        """Gives that transport's link, which need not be connected to any rank yet. The device is current."""
        if name in self._links:
            return self._links[name]
        member, presence = self._member, self._site.presence
        ordered, timeout = self._site.settings.ordered, lambda: presence.timeout
        link = _LINKS[name](Context(member.channel, member.wire, device, ordered, timeout, members.abort_at_exit))
        try:
            link.allocate()
            if isinstance(link, EnqueuedLink) and link.progress:
                self._watches[name] = Watch(link.progress, presence, link.check_errors)
        except BaseException:
            link.release()
            raise
        if self.device == HOST:
            member.before_last_note.append(self._leave)
        self._links[name], self.device = link, device
        return link

    def transport_for_pair(self, said: Sequence[Any]) -> str | None:
        """The transport for the messages of two ranks with that equipment, or None if they must go through the host."""
        wanted, reasons = self.name or self._site.settings.gpu_transport, _obstacles_between(self._site, said)
        return next((name for name in ("nccl", "ipc") if wanted in (name, "auto") and not reasons[name]), None)

    def connected_link(self, name: str, ranks: tuple[int, ...]) -> EnqueuedLink | None:
        link = self._links.get(name)
        return link if isinstance(link, EnqueuedLink) and link.is_connected(ranks) else None

    def add_exchange(self, name: str, plan: _native.Plan, program: GpuProgram, traffic: Traffic) -> None:
        assert self.link
        program.add_exchange(collective_course(name, plan, traffic, self.link), self.link, self.trusts_streams)
        program.attach_to(plan)

    def admit_capture(self, binding: Binding, handoff: Handoff | None) -> None:
        """All ranks are capturing this call."""
        if binding.plan.gpu_loads() and not isinstance(self.link, EnqueuedLink):
            found = f"a CUDA graph cannot capture it, since gpu_transport {self.name!r} waits for the data on the host"
            raise Refused(ValueError(f"{found}; only 'nccl' and 'ipc' can be captured"))
        assert binding.gpu
        with binding.gpu.placement.entered(handoff):
            if capture := capture_of(current_stream()):
                capture.keep(self._member.user())  # The program may drop the group, and still replay the graph.

    def _is_idle(self) -> bool:
        if not self._links:
            return True
        try:
            with on_device(self.device):
                return all(link.is_idle() for link in self._links.values())
        except RuntimeError:  # After an error on the GPU nothing more runs there, and the program's next call says so.
            return True

    def _leave(self) -> bool:
        """Gives whether it has disconnected. The GPU must first finish the calls that it has been given."""
        if not self._is_idle():
            return False
        for name in self._links:
            self._disconnect(name)
        return True

    def _disconnect(self, name: str) -> None:
        if name in self._watches:
            self._watches.pop(name).close()
        if name in self._links:
            with suppress(RuntimeError), on_device(self.device):  # After an error on the GPU, every call fails.
                self._links[name].disconnect()

    def release(self) -> None:
        self.link = None
        while self._links:
            _, link = self._links.popitem()
            with suppress(RuntimeError), on_device(self.device):
                link.release()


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
