"""Whole steps of training and of decoding on a GPU, through torch.distributed. Importing this needs PyTorch."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from distcomm.bench.case import Call, Case, Contender
from distcomm.bench.gpt2 import Gpt2
from distcomm.bench.job import Job
from distcomm.bench.workloads import VOCABULARY

LAYERS, ROWS, TOKENS = 12, 8, 512
DECODED_LAYERS, DECODED_ROWS, DECODED_WIDTH = 48, 16, 4096
_TOLERANCE = 0.05  # of a result's norm, for bfloat16


def _use_the_gpu(job: Job) -> None:
    torch.cuda.set_device(job.device.xp.cuda.Device().id)
    torch.manual_seed(0)


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((found.float() - expected.float()).norm() <= _TOLERANCE * expected.float().norm())


def _with_ddp(model: Gpt2, group: Any) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def _with_fsdp2(model: Gpt2, group: Any) -> nn.Module:
    mesh = DeviceMesh.from_group(group, "cuda")
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def _step(model: Gpt2, wrapped: nn.Module, tokens: torch.Tensor) -> Call:
    """It returns one gradient. The learning rate is 0, which costs the same, so that every step has the same one."""
    optimizer = torch.optim.AdamW(wrapped.parameters(), lr=0, fused=True)

    def run() -> Any:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = wrapped(tokens)
        loss.backward()
        optimizer.step()
        return model.positions.weight.grad

    return run


def _training(wrap: Callable[[Gpt2, Any], nn.Module], job: Job) -> Case:
    _use_the_gpu(job)
    with torch.device("cuda"):
        model, tokens = Gpt2(LAYERS), torch.randint(VOCABULARY, (job.size, ROWS, TOKENS + 1))
    alone = copy.deepcopy(model)
    expected = torch.stack([_step(alone, alone, rows)() for rows in tokens]).mean(0)

    def contender(name: str, group: Any) -> Contender:
        replica = copy.deepcopy(model)
        return Contender(name, _step(replica, wrap(replica, group), tokens[job.rank]), allocates=True)

    def check(grads: Any) -> bool:
        if isinstance(grads[0], DTensor):
            return _is_close(grads[0].to_local(), expected.chunk(job.size)[job.rank])
        return _is_close(grads[0], expected)

    contenders = [contender(name, group) for name, group in job.process_groups().items()]
    parameters = list(model.parameters())
    return Case(contenders, [], check, sum(each.nbytes for each in parameters), len(parameters))


def _decode(job: Job) -> Case:
    """A tensor-parallel model's step for one token: many small products, each followed by an all_reduce."""
    _use_the_gpu(job)
    start = torch.randn(DECODED_ROWS, DECODED_WIDTH, device="cuda").bfloat16()
    weight = (torch.randn(DECODED_WIDTH, DECODED_WIDTH, device="cuda") / DECODED_WIDTH**0.5 / job.size).bfloat16()

    def run(all_reduce: Callable[[torch.Tensor], object]) -> torch.Tensor:
        hidden = start
        for _ in range(DECODED_LAYERS):
            hidden = (hidden @ weight).tanh()
            all_reduce(hidden)
        return hidden

    expected = run(lambda hidden: hidden.mul_(job.size))  # All ranks have the same.
    contenders = [
        Contender(name, partial(run, partial(dist.all_reduce, group=group)), allocates=True)
        for name, group in job.process_groups().items()
    ]
    return Case(contenders, [], lambda results: _is_close(results[0], expected), DECODED_LAYERS * start.nbytes)


STEPS: dict[str, Callable[[Job], Case]] = {
    "decode": _decode,
    "DDP step": partial(_training, _with_ddp),
    "FSDP2 step": partial(_training, _with_fsdp2),
}
