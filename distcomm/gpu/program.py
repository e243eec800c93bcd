"""What the GPU does for a plan: its tables before and after the exchange, and the exchange."""

from collections.abc import Callable
from functools import partial

import distcomm._native as _native
from distcomm.gpu.executor import GpuExchange
from distcomm.gpu.streams import Placement, current_stream
from distcomm.gpu.tables import Addresses, Table, table_of
from distcomm.tensors.gpu_memory import release_finished

_MAX_PLACEMENTS = 8

Launch = Callable[[bytes], bool]  # It takes the packed addresses, and gives whether it has run the call.


class GpuProgram:
    """The plan owns it. So it must not refer to the plan, since Python cannot collect a cycle through C++."""

    def __init__(self, plan: _native.Plan) -> None:
        before, after = plan.before, plan.after
        self.placement = Placement(plan.device, cupy=plan.gpu_has_cupy, torch=plan.gpu_has_torch)
        self.exchange: GpuExchange | None = None  # It is made once the group has a link.
        self.chunks: list[tuple[_native.Pass, Table | None]] = []  # of a message
        self._before, self._after = ([table for each in all if (table := table_of(each))] for all in (before, after))
        self._uses_host = plan.exchanges_on_host or any(each.uses_host for each in before + after)
        self._is_local, self._slots = not plan.digest, plan.slots
        self._residents: tuple[Addresses, ...] = ()

    def locate(self, packed: bytes, stream: int) -> Addresses:
        """A training loop passes the same buffers again and again, so the last few long lists stay on the GPU."""
        for addresses in self._residents:
            if addresses.packed == packed:
                return addresses
        addresses = Addresses(packed)
        if addresses.many:
            addresses.many.on(stream)
            self._residents = (addresses, *self._residents[: _MAX_PLACEMENTS - 1])
        return addresses

    def pin(self, addresses: Addresses) -> None:
        """Uploads all that a bound step needs, so that running it is only launches, on any stream."""
        with self.placement.entered():
            if addresses.many:
                addresses.many.pin(current_stream())
            for table in self._before + self._after:
                table.pin(addresses, current_stream())

    def run(self, addresses: Addresses, stream: int, on_host: Callable[[bool], bool] | None = None) -> bool:
        """False if the other ranks do not agree. `on_host` does the host's share, and is told whether they have."""
        for table in self._before:
            table.run(addresses, stream)
        if self.exchange and not self.exchange.run(addresses, stream):
            return False
        if on_host and not on_host(self.exchange is not None):
            return False
        for table in self._after:
            table.run(addresses, stream)
        return True

    def is_ready(self) -> bool:
        """Whether results that are allocated now would belong to the right GPU and stream."""
        release_finished()
        return self.placement.stream() is not None

    def launcher(self, bound: Addresses | None = None) -> Launch | None:
        """The one function that does all the plan's work, unless the host has a share in that."""
        if self._uses_host or not (self._is_local or self.exchange):
            return None
        if self._is_local and len(self._after) == 1 and self._slots <= _native.FEW_ADDRESSES:
            (table,) = self._after
            if not (bound and table.written):
                return partial(table.repeat, self.placement.stream)
        return partial(self._launch, bound)

    def _launch(self, bound: Addresses | None, packed: bytes) -> bool:
        stream = self.placement.stream()
        if stream is None:
            return False
        try:
            addresses = bound or self.locate(packed, stream)
        except MemoryError:  # Binding the call meets it again, and tells the other ranks.
            return False
        return self.run(addresses, stream)

    def attach_to(self, plan: _native.Plan) -> None:
        """Lets the first attempt of later calls run the plan."""
        plan.gpu_program, plan.gpu_ready, plan.gpu_launch = self, self.is_ready, self.launcher()


def gpu_program(plan: _native.Plan) -> GpuProgram:
    program: GpuProgram | None = plan.gpu_program
    if program is None:
        program = GpuProgram(plan)
        program.attach_to(plan)
    return program
