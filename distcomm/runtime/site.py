"""What a rank has once its group has started."""

from dataclasses import dataclass, field

import distcomm._native as _native
from distcomm.host.transport import HostTransport
from distcomm.launcher.workers import Place
from distcomm.runtime.presence import Presence
from distcomm.schedules.steps import Pattern, Topology
from distcomm.settings import Settings
from distcomm.trace import Timeline


@dataclass
class Site:
    settings: Settings
    presence: Presence
    hosts: Topology
    host: HostTransport
    world_ranks: list[int]
    timeline: Timeline | None
    _schedules: dict[tuple[Pattern, int], _native.Schedules] = field(default_factory=dict)

    def schedules(self, pattern: Pattern, root: int) -> _native.Schedules:
        if (pattern, root) not in self._schedules:
            self._schedules[pattern, root] = self.host.schedules(pattern, root, self.settings.ordered)
        return self._schedules[pattern, root]

    @property
    def place(self) -> Place:
        rank = self.presence.channel.rank
        neighbours = self.hosts.islands[self.hosts.island_of[rank]]
        return Place(rank, self.hosts.size, neighbours.index(rank), len(neighbours))
