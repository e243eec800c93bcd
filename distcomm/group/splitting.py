"""Group.split."""

from typing import Any

import numpy as np

from distcomm.group.calls import Calls
from distcomm.group.startup import Site, start
from distcomm.plan.arguments import optional_integer


def split_site(calls: Calls, color: Any, key: Any) -> Site | None:
    member = calls.member

    def choice() -> Any:
        chosen = optional_integer("color", color), optional_integer("key", key)
        if any(value and not -(1 << 63) <= value < 1 << 63 for value in chosen):
            raise ValueError(f"color and key are {chosen}, but must fit 64 bits")
        return np.array(
            [chosen[0] is not None, chosen[0] or 0, member.rank if chosen[1] is None else chosen[1]], np.int64
        )

    def divide(choices: list[Any]) -> Any:
        """MPI's call blocks, which is safe straight after a round that every rank was in."""
        own = choices[member.rank]
        mates = sorted((each[2], rank) for rank, each in enumerate(choices) if each[0] and each[1] == own[1])
        if not own[0]:
            return member.channel.comm.Split(member.channel.mpi.UNDEFINED, 0)
        return member.channel.comm.Split(mates[0][1], mates.index((own[2], member.rank)))

    comm = calls.converted((("Group.split",),), choice, divide, async_op=False)
    return start(comm, member.site.settings, crowded=member.site.host.crowded) if comm else None
