"""How PyTorch's ranks find each other through MPI: the `distcomm://` rendezvous, and new process groups."""

import functools
import os
import socket
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore, _DistributedBackendOptions
from torch.distributed.constants import default_pg_timeout

import distcomm as dc
from distcomm.launcher import load_mpi
from distcomm.torch._process_group import ProcessGroup

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.005


def rendezvous(url: str, timeout: timedelta = default_pg_timeout) -> Iterator[tuple[Store, int, int]]:
    """Yields an empty store that all ranks share, this rank, and the number of ranks."""
    with dc.init(**_settings(timeout)) as world:
        claimed = dict(parse_qsl(urlparse(url).query))
        if dist.is_torchelastic_launched():
            claimed = {"rank": os.environ["RANK"], "world_size": os.environ["WORLD_SIZE"]}
        _check_place(int(claimed.get("rank", world.rank)), int(claimed.get("world_size", world.size)))

        hosts = world.all_gather_object(socket.gethostname())
        one_host = len(set(hosts)) == 1
        port, prefix = world.broadcast_object((_serve_store(one_host), uuid.uuid4().hex) if world.rank == 0 else None)
        store = TCPStore(_LOOPBACK if one_host else hosts[0], port, timeout=timeout)
        found = PrefixStore(prefix, store), world.rank, world.size
    yield found


def create_process_group(options: _DistributedBackendOptions, pg_options: object) -> ProcessGroup:
    """PyTorch calls this on a group's members only."""
    if pg_options is not None:
        raise ValueError("the distcomm backend takes no pg_options: use DISTCOMM_* variables or DISTCOMM_CONFIG")
    members = options.global_ranks_in_group
    if not members:  # the default group
        _check_place(options.group_rank, options.group_size)
        return ProcessGroup(dc.init(**_settings(options.timeout)), options.store)

    _check_place(dist.get_rank(), dist.get_world_size())
    _await_members(options)
    world = load_mpi().COMM_WORLD
    everyone = world.Get_group()
    subset = everyone.Incl(members)
    comm = world.Create_group(subset)
    try:
        return ProcessGroup(dc.init(comm, **_settings(options.timeout)), options.store)
    finally:
        for handle in comm, subset, everyone:
            handle.Free()


def _settings(timeout: timedelta) -> dict[str, Any]:
    """PyTorch always passes a timeout; its default must not override DISTCOMM_TIMEOUT."""
    return {} if timeout == default_pg_timeout else {"timeout": timeout.total_seconds()}


def _check_place(rank: int, size: int) -> None:
    world = load_mpi().COMM_WORLD
    if (rank, size) != (world.rank, world.size):
        raise dc.DistcommError(
            f"PyTorch takes this process for rank {rank} of {size}, but MPI for rank {world.rank} of {world.size}. "
            "Start the job with `distcomm run` or mpirun, not torchrun, and call "
            'init_process_group(..., init_method="distcomm://") with no rank or world_size.'
        )


@functools.cache
def _serve_store(one_host: bool) -> int:
    """Starts the job's one store server and returns its port. It has no authentication, so loopback if possible."""
    listener = socket.create_server((_LOOPBACK if one_host else "", 0), backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    server = TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    # Other ranks may need it after this one's script has ended. MPI keeps its attributes until it is finalised.
    world = load_mpi().COMM_WORLD
    world.Set_attr(world.Create_keyval(), server)
    return port


def _await_members(options: _DistributedBackendOptions) -> None:
    """`Create_group` has no deadline and ignores Ctrl-C, so it is entered only when all members are on their way."""
    store, members = options.store, options.global_ranks_in_group
    deadline = time.monotonic() + options.timeout.total_seconds()
    visit = store.add(f"visits/{options.group_rank}", 1)  # PyTorch may reuse a destroyed group's name and keys
    store.add("visits", 1)
    while store.add("visits", 0) < visit * len(members):
        if time.monotonic() > deadline:
            missing = [member for rank, member in enumerate(members) if store.add(f"visits/{rank}", 0) < visit]
            message = f"new_group({members}): ranks {missing} did not call it within {options.timeout}"
            raise dc.CollectiveTimeout(message, missing)
        time.sleep(_POLL_SECONDS)
