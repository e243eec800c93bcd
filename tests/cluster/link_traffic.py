"""Writes the bytes that host1 sends and receives in each main collective, and in MPI's own, over the least possible."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

import distcomm as dc

COUNTERS = [Path("/sys/class/net/eth0/statistics", name) for name in ("tx_bytes", "rx_bytes")]
SHAPES = [(1024, 4096), (1021, 1031), (2 << 20,), *[(257, 3)] * 200]

world = dc.init()
ratios = {}


def measure(name, least_each_way, call):
    world.barrier()
    before = [int(counter.read_text()) for counter in COUNTERS]
    world.barrier()
    result = call()
    world.barrier()
    time.sleep(0.05)  # for the last acknowledgements
    ratios[name] = [(int(c.read_text()) - start) / least_each_way for c, start in zip(COUNTERS, before, strict=True)]
    return result


base = [(np.arange(np.prod(shape)) % 1009).astype(np.float32).reshape(shape) for shape in SHAPES]
mine = [tensor + world.rank for tensor in base]
sums = [tensor * world.size + sum(range(world.size)) for tensor in base]
size = sum(tensor.nbytes for tensor in base)

# Each host must hear once about the half that it ends up with, or for all_reduce about both halves.
shards = measure("reduce_scatter", size / 2, lambda: world.reduce_scatter(mine, axis=None))
gathered = measure("all_gather", size / 2, lambda: world.all_gather(shards, axis=None))
reduced = measure("all_reduce", size, lambda: world.all_reduce(mine))
for expected, flat, whole in zip(sums, gathered, reduced, strict=True):
    np.testing.assert_array_equal(flat, expected.ravel())
    np.testing.assert_array_equal(whole, expected)

whole = np.ones(8 << 20, np.float32)
part, comm = whole[: whole.size // world.size].copy(), MPI.COMM_WORLD
measure("MPI Reduce_scatter_block", whole.nbytes / 2, lambda: comm.Reduce_scatter_block(whole, part))
measure("MPI Allgather", whole.nbytes / 2, lambda: comm.Allgather(part, whole))
measure("MPI Allreduce", whole.nbytes, lambda: comm.Allreduce(MPI.IN_PLACE, whole))

if world.rank == 0:
    Path(sys.argv[1]).write_text(json.dumps(ratios))
