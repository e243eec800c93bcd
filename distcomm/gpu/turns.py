"""One order for all the calls that make a GPU wait for another rank.

Two streams may share a hardware queue, so a wait that is queued can hold up any later work of its process. If two
ranks queued the calls of two groups in opposite orders, each would then wait for the other for ever. So a process
queues one such call at a time, and only while it is that call's turn on all of its ranks.
"""

import random
import sys
import time
from collections.abc import Callable
from typing import Any

import distcomm._native as _native
from distcomm.errors import DistcommError

_HAS_TURN, _LACKS_TURN = 4, 0  # These stand in for a digest. Those of plans are odd.
_LONGEST_PAUSE = 200e-6  # seconds

_holder: dict[None, "Turn"] = {}
_random = random.SystemRandom()  # The program may have given all ranks the same seed.


class Turn:
    """Unlike a lock, it may be ended without knowing whether it was taken, so no exception can leave it taken."""

    def try_to_take(self) -> bool:
        return _holder.setdefault(None, self) is self

    def end(self) -> None:
        if _holder.get(None) is self:
            del _holder[None]

    def run_with_all(self, wire: _native.Wire, timeout: float, job: Callable[..., None], *arguments: Any) -> None:
        """All ranks of the group are here. A rank never keeps its turn while another lacks it."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                if wire.agree(_HAS_TURN if self.try_to_take() else _LACKS_TURN):
                    return job(*arguments)
            finally:
                self.end()
            if time.monotonic() > deadline:
                raise DistcommError(f"on some rank, another call has been queuing its GPU work for {timeout:g} s")
            time.sleep(_random.uniform(0, _LONGEST_PAUSE))


def beside_torchs_nccl() -> bool:
    """Whether PyTorch has NCCL groups here. They know nothing of turns, and rely on the order of the program."""
    distributed = sys.modules.get("torch.distributed.distributed_c10d")
    return bool(distributed and any("nccl" in each for each in list(distributed._world.pg_backend_config.values())))
