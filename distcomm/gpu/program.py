"""What the GPU does for a plan: its tables before and after the exchange, and the exchange."""

from collections.abc import Callable
from functools import partial

import distcomm._native as _native
from distcomm.gpu.executor import Course, write_script
from distcomm.gpu.graphs import Capture, is_capturing, release_ended
from distcomm.gpu.links.link import Link, Script
from distcomm.gpu.placement import Placement
from distcomm.gpu.tables import Addresses, Table, table_of
from distcomm.tensors import gpu_memory

_MAX_PLACEMENTS = 8

Launch = Callable[..., bool]  # native/route/first_attempt.cpp calls it.


class GpuProgram:
    """The plan owns it. So it must not refer to the plan, since Python cannot collect a cycle through C++."""

    link: Link | None = None  # A collective gets these once the group has a link.
    _course: Course
    is_identity = False  # If so, a call in place has nothing to do.
    _trusts_streams = False
    _residents: tuple[Addresses, ...] = ()

    def __init__(self, plan: _native.Plan, placement: Placement) -> None:
        """The plan's GPU is current."""
        before, after = plan.before, plan.after
        self.placement = placement
        self._before = [table for each in before if (table := table_of(each))]
        self._after = [table for each in after if (table := table_of(each))]
        self.uses_host = plan.exchanges_on_host or any(each.uses_host for each in before + after)
        self._digest, self._slots, self._nbytes = plan.digest, plan.slots, plan.moved_bytes
        self._scripts: dict[int, Script] = {}  # a collective's, by the bank that it starts with
        self.message_scripts: dict[tuple[Link, int], Script] = {}  # by peer
        self.chunks: list[tuple[_native.Pass, Table | None]] = []  # of a message that goes through the host

    def locate(self, packed: bytes, stream: int) -> Addresses:
        """A training loop passes the same buffers again and again, so the last few long lists stay on the GPU."""
        for addresses in self._residents:
            if addresses.packed == packed and not is_capturing(stream):
                return addresses
        addresses = Addresses(packed)
        if addresses.many and not is_capturing(stream):  # A graph gets a list of its own, which is pinned.
            addresses.many.on(stream)
            self._residents = (addresses, *self._residents[: _MAX_PLACEMENTS - 1])
        return addresses

    def pin(self, addresses: Addresses, script: Script | None = None) -> None:
        """Uploads all that a bound step or a graph needs, so that running it is only launches, on any stream."""
        if addresses.many:
            addresses.many.pin()
        for each in script.queued if script else self._before + self._after:
            if isinstance(each, Table):
                each.pin(addresses)

    def add_exchange(self, course: Course, link: Link, trusts_streams: bool) -> None:
        self._course, self.link, self._trusts_streams = course, link, trusts_streams
        self.is_identity = link.channel.size == 1 and not (self._before or self._after or self.uses_host)

    def prepare(self, plan: _native.Plan) -> None:
        """Writes the script for the link's next collective."""
        if (link := self.link) and (bank := link.first_bank) not in self._scripts:
            self._scripts[bank] = write_script(plan, self._course, link, bank, self._before, self._after)

    def run_passes(self, addresses: Addresses, stream: int, capture: Capture | None = None) -> None:
        """This is all, for a plan that exchanges nothing on the GPU."""
        if capture:
            self.pin(addresses)
        for table in self._before + self._after:
            table.run(addresses, stream)

    def run_exchange(self, addresses: Addresses, stream: int, capture: Capture | None = None) -> bool:
        """False if the other ranks do not agree. Nothing has been queued then."""
        link = self.link
        assert link
        if not link.wire.agree(self._digest):
            return False
        script = self._scripts[link.first_bank]
        if capture:
            self.pin(addresses, script)
        link.run_collective(script, addresses, stream, capture)
        return True

    def guard(self, tensors: _native.Tensors, stream: int) -> None:
        """Lets the caller drop the tensors of a collective that has been queued on its own stream."""
        if self._trusts_streams or not gpu_memory.guard(tensors, self._nbytes, stream):
            gpu_memory.release_finished()  # A new hold would have released the earlier ones.

    def is_ready(self) -> bool:
        """Whether results that are allocated now would belong to the right GPU and stream."""
        gpu_memory.release_finished()
        return self.placement.stream() is not None

    def launcher(self, bound: Addresses | None = None) -> Launch | None:
        """The one function that does all the plan's work, unless the host has a share in that."""
        if self.uses_host:
            return None
        if self._digest:
            return partial(self._launch_collective, bound) if self.link else None
        if len(self._after) == 1 and self._slots <= _native.FEW_ADDRESSES and not (bound and self._after[0].written):
            return partial(self._after[0].repeat, self.placement.stream)
        return partial(self._launch_passes, bound)

    def _located(self, packed: bytes, stream: int) -> Addresses | None:
        try:
            return self.locate(packed, stream)
        except MemoryError:  # Binding the call meets it again, and tells the other ranks.
            return None

    def _launch_passes(self, bound: Addresses | None, packed: bytes) -> bool:
        stream = self.placement.stream()
        if stream is None or not (addresses := bound or self._located(packed, stream)):
            return False
        self.run_passes(addresses, stream)
        return True

    def _launch_collective(
        self, bound: Addresses | None, packed: bytes, tensors: _native.Tensors, in_place: bool
    ) -> bool:
        link = self.link
        assert link
        if in_place and self.is_identity:
            return True
        stream = self.placement.stream()
        if stream is None or link.first_bank not in self._scripts:
            return False
        if not (addresses := bound or self._located(packed, stream)) or not self.run_exchange(addresses, stream):
            return False
        release_ended()
        self.guard(tensors, stream)
        return True

    def attach_to(self, plan: _native.Plan) -> None:
        """Lets the first attempt of later calls run the plan."""
        plan.gpu_program, plan.gpu_ready, plan.gpu_launch = self, self.is_ready, self.launcher()
