"""Group.split."""

from typing import Any

import numpy as np

from distcomm.group.startup import making_communicator, start
from distcomm.plan.arguments import optional_integer
from distcomm.runtime import members
from distcomm.runtime.calls import Calls
from distcomm.runtime.site import Site
from distcomm.runtime.work import check_not_forked


def split_site(calls: Calls, color: Any, key: Any) -> Site | None:
    member = calls.member
    check_not_forked()
    members.close_dropped()

    def choice() -> Any:
        chosen = optional_integer("color", color), optional_integer("key", key)
        return np.array(
            [chosen[0] is not None, chosen[0] or 0, member.rank if chosen[1] is None else chosen[1]], np.int64
        )

    def divide(choices: list[Any]) -> Any:
        """MPI's call blocks, which is safe straight after a round that every rank was in."""
        own = choices[member.rank]
        joined = sorted((each[2], rank) for rank, each in enumerate(choices) if each[0] and each[1] == own[1])
        with making_communicator("Group.split"):
            if not own[0]:
                return member.channel.comm.Split(member.channel.mpi.UNDEFINED, 0)
            return member.channel.comm.Split(joined[0][1], joined.index((own[2], member.rank)))

    comm = calls.converted((("Group.split",),), choice, divide, async_op=False)
    return (
        start("Group.split", comm, member.site.settings, oversubscribed=member.site.host.oversubscribed)
        if comm
        else None
    )
