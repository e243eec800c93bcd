"""DeepSpeed's shared-memory all-reduce, which is the strongest peer on one host."""

import importlib
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import distcomm as dc
from distcomm.bench import peers
from distcomm.bench.case import Array, Call
from distcomm.bench.timer import describe, first_problem

# The `vector_kernel_level` that each dtype needs: AVX2 or AVX-512. DeepSpeed silently skips all other dtypes.
NEEDED_LEVELS = {"float32": 1, "float16": 2, "bfloat16": 2}


class Unavailable(Exception):
    """Raised on every rank, with the reason."""


class DeepSpeed(NamedTuple):
    all_reduce: Callable[[Array], Any]  # It sums a PyTorch tensor in place.
    as_torch: Callable[[Array], Array]
    dtypes: list[str]  # those that it can sum on this processor

    def per_tensor(self, arrays: Sequence[Array]) -> Call:
        return peers.in_turn([partial(self.all_reduce, self.as_torch(x)) for x in arrays])

    def concatenated(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Call:
        sources, targets = ([x.reshape(-1) for x in side] for side in (inputs, outputs))
        buffer = np.concatenate(sources)
        unpack = peers.copies(targets, peers.carve(buffer, [x.size for x in targets]))
        return peers.in_turn([partial(np.concatenate, sources, out=buffer), self.per_tensor([buffer]), unpack])


def connect(world: dc.Group, torch: Any, as_torch: Callable[[Array], Array]) -> DeepSpeed:
    """All ranks must be on one host. DeepSpeed compiles its extension on first use, which takes about a minute."""
    problem = None
    try:
        # It prints as it loads, and standard output may be the JSON report.
        with patch.dict(os.environ, DS_ACCELERATOR="cpu"), redirect_stdout(sys.stderr):
            extension = importlib.import_module("deepspeed.ops.op_builder").ShareMemCommBuilder().load(verbose=False)
        level = extension.vector_kernel_level()
    except Exception as error:
        problem = describe(error)
    if problem := first_problem(world, problem):
        raise Unavailable(problem)

    # The address and port only name its files in /dev/shm, which it never removes.
    token = world.broadcast_object(secrets.token_hex(8))
    with patch.dict(os.environ, LOCAL_SIZE=str(world.size), MASTER_ADDR=token, MASTER_PORT="0"):
        extension.initialize(world.size, world.rank)
    world.barrier()
    for file in Path("/dev/shm").glob(f"deepspeed_*_{token}_0_{world.rank}"):
        file.unlink()
    dtypes = [name for name, needed in NEEDED_LEVELS.items() if level >= needed]
    return DeepSpeed(torch.ops.deepspeed.inference_all_reduce_.default, as_torch, dtypes)
