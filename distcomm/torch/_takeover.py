"""`distcomm run --torch`: the default process group is distcomm's, whichever backend the script names."""

import functools
import inspect
from typing import Any

from torch.distributed import distributed_c10d as c10d


def take_over() -> None:
    """Every group is made by one helper, so this also covers the calls that frameworks and DeviceMesh make."""
    make_group = c10d._new_process_group_helper
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def make_distcomm_group(*positional: Any, **keywords: Any) -> Any:
        arguments = signature.bind(*positional, **keywords).arguments
        if not arguments["global_ranks_in_group"]:  # This is the default group.
            if arguments["backend"] == c10d.Backend.MPI:  # PyTorch has made no store for it.
                store, rank, size = next(c10d.rendezvous("distcomm://"))  # type: ignore[attr-defined]
                arguments.update(store=store, group_rank=rank, group_size=size)
            arguments["backend"] = c10d.Backend("distcomm")
        if arguments["backend"] == "distcomm":
            arguments["backend_options"] = None  # They were meant for the backend that the script names.
        return make_group(**arguments)

    c10d._new_process_group_helper = make_distcomm_group
