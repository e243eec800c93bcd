"""The scripts of the tests that start whole jobs; the argument names one."""

import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import distcomm.torch  # noqa: F401


def start(backend="distcomm"):
    dist.init_process_group(backend, init_method="distcomm://")


def raise_ahead_of_a_barrier():
    start()
    if dist.get_rank() == 1:
        raise KeyError("lost on rank 1")
    dist.barrier()


def stall():
    start()
    group = dist.new_group(timeout=timedelta(seconds=2))
    if dist.get_rank() == 1:
        time.sleep(1000)
    dist.barrier(group)


def outlive_rank_0():
    start()
    rank = dist.get_rank()
    time.sleep(2 * rank)
    group = dist.new_group([1])
    if rank == 1:
        dist.barrier(group)
        print("the late subgroup works")
    dist.destroy_process_group()


def share_the_store():
    start()
    store, rank, size = dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size()
    store.set(f"host of {rank}", socket.gethostname())
    hosts = [store.get(f"host of {peer}").decode() for peer in range(size)]
    total = torch.tensor([rank])
    group = dist.new_group([1, 2])
    if rank > 0:
        dist.all_reduce(total, group=group)
    if rank == 2:
        print(hosts, total.item())
    dist.destroy_process_group()


def under_gloo():
    start("gloo")
    by_gloo, by_distcomm = (torch.arange(3.0) + dist.get_rank() for _ in range(2))
    dist.all_reduce(by_gloo)
    dist.all_reduce(by_distcomm, group=dist.new_group(backend="distcomm"))
    assert by_gloo.tolist() == by_distcomm.tolist() == [1, 3, 5]
    print("both backends agree")
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
