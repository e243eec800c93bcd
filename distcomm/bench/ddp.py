"""The time that communication adds to a DistributedDataParallel step. Importing this needs PyTorch."""

import copy
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn import functional

from distcomm.bench.case import Call, Case, Contender, bus_factor
from distcomm.bench.job import Job
from distcomm.bench.workloads import CONTEXT, VOCABULARY, WIDTH

LAYERS, HEADS = 6, 12
TOKENS = 32  # few, so that the noise of the computation does not drown the communication


class DistilGpt2(nn.Module):
    """DistilGPT-2's architecture, without dropout, so that every step has the same gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        for embedding in (self.words, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)  # the default gives subnormal probabilities, which are slow

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token."""
        length = tokens.shape[1] - 1
        hidden = self.words(tokens[:, :-1]) + self.positions(torch.arange(length))
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = functional.linear(self.norm(hidden), self.words.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def _step(model: nn.Module, tokens: torch.Tensor) -> Call:
    def run() -> list[Any]:
        model.zero_grad(set_to_none=False)  # faulting in new pages is noisy
        model(tokens).backward()
        return [parameter.grad for parameter in model.parameters()]

    return run


def training_step(job: Job) -> Case:
    job.require_memory(5 * 10**9)
    torch.manual_seed(0)
    model = DistilGpt2()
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
