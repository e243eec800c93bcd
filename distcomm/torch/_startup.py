"""How PyTorch's ranks find each other through MPI: the `distcomm://` rendezvous, and new process groups."""

import os
import secrets
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, _DistributedBackendOptions
from torch.distributed.constants import default_pg_timeout

import distcomm as dc
from distcomm.launcher import load_mpi
from distcomm.launcher.foreign import is_mpis_rank, join_foreign_ranks, on_several_hosts
from distcomm.launcher.joining import Meeting, join
from distcomm.runtime.work import check_not_forked
from distcomm.torch import _store, _subgroups
from distcomm.torch._process_group import ProcessGroup

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def rendezvous(url: str, timeout: timedelta = default_pg_timeout) -> Iterator[tuple[Store, int, int]]:
    """Yields an empty store that all ranks share, this rank, and the number of ranks."""
    with dc.init(**_settings(timeout)) as world:
        claimed = dict(parse_qsl(urlparse(url).query))
        _check_place(int(claimed.get("rank", world.rank)), int(claimed.get("world_size", world.size)), world)
        _subgroups.prepare(world)
        found = _store.new_store(world, timeout), world.rank, world.size
    yield found


def create_process_group(options: _DistributedBackendOptions, pg_options: object) -> ProcessGroup:
    """PyTorch calls this on a group's members only."""
    if pg_options is not None:
        raise ValueError("the distcomm backend takes no pg_options: use DISTCOMM_* variables or DISTCOMM_CONFIG")
    members = options.global_ranks_in_group
    if not members:  # the default group
        _join_through_store(options)
        world = dc.init(**_settings(options.timeout))
        try:
            _check_place(options.group_rank, options.group_size, world)
            _subgroups.prepare(world)
        except BaseException:
            world.close()
            raise
        return ProcessGroup(world, options.store)

    check_not_forked()
    join_foreign_ranks(options.timeout.total_seconds())
    _check_place(dist.get_rank(), dist.get_world_size(), load_mpi().COMM_WORLD)
    with _subgroups.communicator(options) as comm:
        return ProcessGroup(dc.init(comm, **_settings(options.timeout)), options.store)


def _join_through_store(options: _DistributedBackendOptions) -> None:
    """Joins processes that MPI did not start. Unlike the variables, the store is there under every launcher."""
    rank, size = options.group_rank, options.group_size
    if size == 1 or is_mpis_rank():
        return
    # A store may outlive its processes, as torchrun's does when it restarts them.
    store = PrefixStore(f"distcomm/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", options.store)
    store.set(f"host of {rank}", socket.gethostname())
    if len({store.get(f"host of {each}") for each in range(size)}) > 1:
        raise on_several_hosts(size)
    name = store.compare_set("meeting", "", secrets.token_hex(8)).decode()
    join(Meeting(name, rank, size), options.timeout.total_seconds())


def _settings(timeout: timedelta) -> dict[str, Any]:
    """PyTorch always passes a timeout; its default must not override DISTCOMM_TIMEOUT."""
    return {} if timeout == default_pg_timeout else {"timeout": timeout.total_seconds()}


def _check_place(rank: int, size: int, world: "dc.Group | Intracomm") -> None:
    if (rank, size) != (world.rank, world.size):
        raise dc.DistcommError(
            f"PyTorch takes this process for rank {rank} of {size}, but MPI for rank {world.rank} of {world.size}. "
            "Call init_process_group with no rank or world_size, or with those of MPI."
        )
