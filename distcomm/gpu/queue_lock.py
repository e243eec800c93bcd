"""One order for all the calls that make a GPU wait for another rank.

Two streams may share a hardware queue, so a wait that is queued can hold up any later work of its process. If two
ranks queued the calls of two groups in opposite orders, each would then wait for the other for ever. So a process
queues one such call at a time, and only while all ranks of the call hold their process's queue lock.
"""

import random
import sys
import time
from collections.abc import Callable
from typing import Any

import distcomm._native as _native
from distcomm.errors import DistcommError

_HOLDS, _LACKS = 4, 0  # These stand in for a digest. Those of plans are odd.
_LONGEST_PAUSE = 200e-6  # seconds

_holder: dict[None, "QueueLock"] = {}
_random = random.SystemRandom()  # The program may have given all ranks the same seed.


class QueueLock:
    """One claim on that lock. Releasing it does no harm if it was not acquired, so no exception can leave it held."""

    def try_to_acquire(self) -> bool:
        return _holder.setdefault(None, self) is self

    def release(self) -> None:
        if _holder.get(None) is self:
            del _holder[None]

    def run_with_all(self, wire: _native.Wire, timeout: float, job: Callable[..., None], *arguments: Any) -> None:
        """All ranks of the group are here. None keeps its lock while another lacks its own."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                if wire.agree(_HOLDS if self.try_to_acquire() else _LACKS):
                    return job(*arguments)
            finally:
                self.release()
            if time.monotonic() > deadline:
                raise DistcommError(f"on some rank, another call has been queuing its GPU work for {timeout:g} s")
            time.sleep(_random.uniform(0, _LONGEST_PAUSE))


def beside_torchs_nccl() -> bool:
    """Whether PyTorch has NCCL groups here. They know nothing of the queue lock, and rely on program order."""
    distributed = sys.modules.get("torch.distributed.distributed_c10d")
    return bool(distributed and any("nccl" in each for each in list(distributed._world.pg_backend_config.values())))
