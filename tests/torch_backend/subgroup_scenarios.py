"""The scripts of test_subgroup_jobs.py, for three ranks. The arguments are a scenario, a backend and an init_method."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from torch._C._distributed_c10d import _DistributedBackendOptions

import distcomm as dc
from distcomm.torch._startup import create_process_group

WORLD = MPI.COMM_WORLD
TIMEOUT = timedelta(seconds=30)


def start():
    dist.init_process_group(*sys.argv[2:], rank=WORLD.rank, world_size=WORLD.size, timeout=TIMEOUT)


def sum_in_subgroup(members, **options):
    group = dist.new_group(members, backend="distcomm", timeout=TIMEOUT, **options)
    if WORLD.rank in members:
        total = torch.tensor([10**WORLD.rank])
        dist.all_reduce(total, group=group)
        assert total.item() == sum(10**member for member in members)
        dist.destroy_process_group(group)


def use_subgroups():
    for members in [1, 2], [0, 2], [0, 1, 2], [1], [1, 2]:
        sum_in_subgroup(members)


def beside_own_messages():
    """First the program's messages wait to be received, and then its receive waits for any message at all."""
    peers, tags = [peer for peer in range(WORLD.size) if peer != WORLD.rank], range(32)
    sends = [WORLD.Isend(np.array([WORLD.rank, tag], np.int32), peer, tag) for peer in peers for tag in tags]
    start()
    use_subgroups()
    found = np.zeros(2, np.int32)
    for peer in peers:
        for tag in tags:
            WORLD.Recv(found, peer)
            assert found.tolist() == [peer, tag]
    MPI.Request.Waitall(sends)

    receive = WORLD.Irecv(found, MPI.ANY_SOURCE, MPI.ANY_TAG)
    use_subgroups()
    # These come last, since after them PyTorch 2.14 gives a new group different names on different ranks.
    for _ in range(2 if WORLD.rank < 2 else 0):
        sum_in_subgroup([0, 1], use_local_synchronization=True)
    assert not receive.Test()
    receive.Cancel()
    receive.Wait()


def from_threads():
    """PyTorch's own list of groups is not safe for threads, so this calls the backend as `new_group` would."""

    def make_group(index):
        options = _DistributedBackendOptions()
        options.store = dist.PrefixStore(f"thread {index}", dist.group.WORLD.get_group_store())
        options.global_ranks_in_group, options.group_rank, options.group_size = [1, 2], WORLD.rank - 1, 2
        options.timeout = TIMEOUT
        return create_process_group(options, None)

    start()
    if WORLD.rank > 0:
        with ThreadPoolExecutor(4) as pool:
            groups = list(pool.map(make_group, range(24)))
        for index, group in enumerate(groups):
            total = torch.tensor([index])
            group.allreduce([total]).wait()
            assert total.item() == 2 * index
    dist.barrier()


def come_too_late():
    """Rank 1 must not take rank 0's next subgroup for the one that rank 0 gave up on."""
    start()
    for turn in range(WORLD.size):
        if turn == WORLD.rank == 2:
            dist.new_group([0, 1], backend="distcomm")
        elif turn == WORLD.rank:
            with pytest.raises(dc.CollectiveTimeout, match=r"ranks \[1\] did not call it"):
                dist.new_group([0, 1], backend="distcomm", timeout=timedelta(seconds=0.2))
        dist.barrier()
    sum_in_subgroup([0, 1])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
    print("all is well")
