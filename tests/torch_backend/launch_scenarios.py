"""Ways to start a process group. Each rank that ends well says which backend and how many ranks it had."""

import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh


def report():
    x = torch.ones(2)
    dist.all_reduce(x)
    assert x.tolist() == [dist.get_world_size()] * 2
    dist.barrier(group=dist.new_group([0, 1]))
    os.write(1, f"{dist.get_backend()} on {dist.get_world_size()} ranks\n".encode())
    dist.destroy_process_group()


def spawned(rank, init_method):
    import distcomm.torch  # noqa: F401

    dist.init_process_group("distcomm", init_method, rank=rank, world_size=2)
    report()


def main(scenario, argument=None):
    if scenario == "spawn":
        return mp.spawn(spawned, [argument], nprocs=2)
    if scenario == "imported":
        import distcomm as dc
        import distcomm.torch

        dist.init_process_group("distcomm", argument)
        world = dc.init()
        assert [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "GROUP_RANK")] == [world.rank, world.rank, 0]
    elif scenario == "mesh":
        assert dist.get_backend(init_device_mesh("cpu", (2,)).get_group()) == "distcomm"
    else:
        dist.init_process_group(argument)
        assert dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
    return report()


if __name__ == "__main__":
    main(*sys.argv[1:])
