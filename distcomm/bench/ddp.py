"""The time that communication adds to a DistributedDataParallel step. Importing this needs PyTorch."""

import copy
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from distcomm.bench.case import Call, Case, Contender, bus_factor
from distcomm.bench.gpt2 import Gpt2
from distcomm.bench.job import Job
from distcomm.bench.workloads import VOCABULARY

LAYERS = 6  # as in DistilGPT-2
TOKENS = 32  # few, so that the noise of the computation does not drown the communication


def _step(model: nn.Module, tokens: torch.Tensor) -> Call:
    def run() -> list[Any]:
        model.zero_grad(set_to_none=False)  # faulting in new pages is noisy
        model(tokens).backward()
        return [parameter.grad for parameter in model.parameters()]

    return run


def training_step(job: Job) -> Case:
    job.require_memory(5 * 10**9)
    torch.manual_seed(0)
    model = Gpt2(LAYERS)
    tokens = torch.randint(VOCABULARY, (job.size, TOKENS + 1))
    expected = _step(copy.deepcopy(model), tokens)()  # one process on the whole batch

    def distributed(group: Any, silent: bool = False) -> Call:
        replica = nn.parallel.DistributedDataParallel(copy.deepcopy(model), process_group=group)
        if silent:
            replica.register_comm_hook(None, noop_hook)
        step = _step(replica, tokens[job.rank, None])
        step()  # DDP rebuilds its buckets after the first step
        return step

    groups = job.process_groups()
    return Case(
        [Contender(name, distributed(group), allocates=True) for name, group in groups.items()],
        [],
        lambda grads: all(torch.allclose(x, y, 1e-3, 1e-5) for x, y in zip(grads, expected, strict=True)),
        sum(grad.nbytes for grad in expected),
        tensors=len(expected),
        bus_factor=bus_factor("all_reduce", job.size),
        floor=distributed(groups["distcomm"], silent=True),
        net_of_floor=True,
    )
