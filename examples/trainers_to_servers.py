"""FSDP2 trainers update tensor-parallel bfloat16 servers on other ranks, checked against one process.

    distcomm run -n 4 examples/trainers_to_servers.py

Both sides hold DTensors, on meshes of their own. One call moves and casts the whole model.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import distcomm as dc
import distcomm.torch

WIDTH, HIDDEN, STEPS = 16, 48, 3


def new_model(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH))


def train_step(model: nn.Module, batch: torch.Tensor) -> None:
    model.zero_grad()
    model(batch).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def main() -> None:
    dist.init_process_group("distcomm")
    world = dc.init()
    if world.size < 2:
        raise SystemExit("this needs a trainer and a server: use at least 2 ranks")
    trainers, servers = DeviceMesh("cpu", range(world.size // 2)), DeviceMesh("cpu", range(world.size // 2, world.size))
    trains = world.rank < trainers.size()
    if trains:
        model = new_model(seed=0)
        fully_shard(model, mesh=trainers)
    else:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(new_model(seed=1).bfloat16(), servers, plan)

    reference = new_model(seed=0)
    for batch in torch.randn(STEPS, trainers.size(), 4, WIDTH):
        if trains:
            train_step(model, batch[world.rank])
            world.reshard(model.state_dict(), dtype=torch.bfloat16)
        else:
            world.reshard(None, dtype=torch.bfloat16, out=model.state_dict())
        train_step(reference, batch)

    if not trains:
        served = {name: weight.full_tensor() for name, weight in model.state_dict().items()}
        torch.testing.assert_close(served, reference.bfloat16().state_dict())
    world.barrier()
    if world.rank == 0:
        print(f"the servers' weights on {world.size} ranks match one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
