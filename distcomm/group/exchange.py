"""A program with a collective in it: its lanes, scheduled and routed over the group's transports."""

from functools import lru_cache

from distcomm import _native
from distcomm.executor import GpuExchange
from distcomm.group.gpu import GpuSite
from distcomm.group.startup import Site
from distcomm.plan.compose import Plan
from distcomm.plan.lanes import Lanes
from distcomm.plan.traffic import Pattern
from distcomm.program import Binding, Program
from distcomm.schedules.choice import SMALL_LANE, choose
from distcomm.schedules.routes import Route, route
from distcomm.schedules.steps import Schedule, Topology


@lru_cache(maxsize=64)
def routed(
    pattern: Pattern, topology: Topology, root: int, large: bool, ordered: bool, rank: int
) -> tuple[Schedule, Route]:
    schedule = choose(pattern, topology, root, large, ordered)
    return schedule, route(schedule, topology, rank)


class CollectiveProgram(Program):
    def __init__(self, plan: Plan, site: Site, gpu: GpuSite, description: bytes, digest: int) -> None:
        super().__init__(plan)
        assert plan.lanes
        lanes, host = plan.lanes, site.host
        self.description, self.digest = description, digest
        read, written = lanes.nbytes(outputs=False), lanes.nbytes(outputs=True)
        self.nbytes = max(read, written)
        self.weight += len(lanes.parts) // 2
        self._site, self._gpu_site, self._wire = site, gpu, host.wire
        self._uses_host = bool(lanes.keys(on_gpu=False))

        schedule, own = self._route(lanes, host.topology, on_gpu=False)
        slots = host.slots(schedule)
        batches = lanes.batches(False, schedule.lanes, schedule.recut, schedule.forms, slots.nbytes, host.topology.size)
        touched = (read + written) * host.cache_sharers
        self._host = _native.Exchange(own, slots, lanes.parts, batches, digest, touched)
        self._gpu_lanes = lanes if lanes.keys(on_gpu=True) else None
        self._gpu: GpuExchange | None = None
        self.insistence = 0  # how many more times it declines a blueprint

    def _route(self, lanes: Lanes, topology: Topology, on_gpu: bool) -> tuple[Schedule, Route]:
        traffic, large = lanes.traffic, lanes.longest_bytes(on_gpu) > SMALL_LANE
        ordered = self._site.settings.ordered or on_gpu
        return routed(traffic.pattern, topology, traffic.root, large, ordered, self._site.presence.channel.rank)

    @property
    def transport(self) -> str:
        used = [self._site.host.name] * (self._uses_host or not self._gpu_lanes)
        return "+".join(used + [self._gpu_site.name] * bool(self._gpu_lanes))

    def _compiled(self) -> _native.Exchange | None:
        return None if self._after or self._gpu_lanes else self._host

    def connect(self, binding: Binding) -> bool:
        """The header round, and whatever the GPU's exchange needs that can fail. All ranks fail alike."""
        if not self._wire.agree(self.digest):
            return False
        if self._gpu_lanes and not self._gpu_site.link:
            self._gpu_site.connect(self.placement.device)
        return True

    def exchange(self, binding: Binding) -> bool:
        if self._gpu_lanes:
            if not self.connect(binding):
                return False
            link = self._gpu_site.link
            assert link and binding.addresses
            if not self._gpu:
                self._gpu = GpuExchange(
                    self._gpu_lanes, link, *self._route(self._gpu_lanes, link.topology, on_gpu=True)
                )
            self._gpu.run(binding.addresses)
            if not self._uses_host:
                return True
        return self._host.run(self._wire, binding.tensors)
