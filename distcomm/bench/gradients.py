"""The forward and backward passes of a gather, beside PyTorch's differentiable one."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from distcomm.bench.case import Array, Case, Contender, Shape, Skip
from distcomm.bench.job import Job
from distcomm.bench.pattern import Pattern
from distcomm.tensors.trees import leaves


def differentiated_gather(job: Job, shapes: Sequence[Shape]) -> Case:
    """`shapes` are those of vectors. The peer's results stay lists of pieces, so it is spared joining them."""
    if not job.gloo:
        raise Skip("needs PyTorch and gloo")
    torch, gather = job.torch, import_module("torch.distributed.nn.functional").all_gather
    own, total = Pattern.of_rank(job.rank, job.size, "float32"), Pattern.of_sum(job.size, "float32")
    lengths = [length // job.size for (length,) in shapes]
    inputs = [torch.ones(length, requires_grad=True) for length in lengths]
    wholes = [job.as_torch(own.new((length * job.size,))) for length in lengths]
    pieces = leaves([whole.tensor_split(job.size) for whole in wholes])

    def both_passes(forward: Callable[[], list[Array]], given: list[Array]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(forward(), inputs, given)

    def check(gradients: Sequence[Array]) -> bool:
        pairs = zip(gradients, lengths, strict=True)
        return all(np.array_equal(found, total.new((length,), job.rank * length)) for found, length in pairs)

    ours = both_passes(lambda: job.world.all_gather(inputs), wholes)
    peer = both_passes(lambda: [piece for x in inputs for piece in gather(x, group=job.gloo)], pieces)
    contenders = Contender("distcomm", ours, allocates=True), Contender("gloo per tensor", peer, allocates=True)
    return Case(contenders, [], check, 4 * sum(lengths) * job.size, len(shapes))
