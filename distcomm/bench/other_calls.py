"""Cases of the other calls on one tensor, each beside the mpi4py call that does the same. The root is rank 0."""

from functools import partial

import numpy as np

from distcomm.bench.case import Array, Call, Case, Contender, Skip
from distcomm.bench.job import Job
from distcomm.bench.pattern import Pattern, poison

CALLS = (
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "all_to_all",
    "in place all_gather",
    "send",
    "sendrecv",
    "async all_gather",
    "async sendrecv",
    "async recv, then send",
)


def other_call(job: Job, name: str, length: int) -> Case:
    """`length` is that of the whole tensor, of which a gather's inputs and a scatter's results are shards."""
    world, comm, rank, size = job.world, job.comm, job.rank, job.size
    if name == "send" and size == 1:
        raise Skip("needs two ranks")
    inputs = np.stack([Pattern.of_rank(each, size, "float32").new((size, length // size)) for each in range(size)])
    x, shard, after, before = inputs[rank].flatten(), inputs[rank, 0].copy(), (rank + 1) % size, (rank - 1) % size
    results: dict[str, Array | None] = {
        "broadcast": inputs[0] if rank else None,
        "reduce": None if rank else inputs.sum(axis=0),
        "gather": None if rank else inputs[:, 0],
        "scatter": inputs[0, rank],
        "all_to_all": inputs[:, rank],
        "in place all_gather": inputs[:, 0],
        "send": inputs[0] if rank == 1 else None,
        "sendrecv": inputs[before],
        "async all_gather": inputs[:, 0],
        "async sendrecv": inputs[before],
        "async recv, then send": inputs[before],
    }
    expected = [] if (result := results[name]) is None else [result.flatten()]
    outputs = [np.empty_like(each) for each in expected]
    out = outputs[0] if outputs else None
    held = out if rank else x  # a broadcast is in place
    own = outputs[0].reshape(size, -1)[rank] if name == "in place all_gather" else None

    def reset() -> None:
        for output in outputs:
            poison(output)
        if own is not None:
            own[:] = shard

    sent, part, received, both = (
        each if each is None else (job.mpi.buffer(each), job.mpi.FLOAT) for each in (x, shard, out, held)
    )

    def receive_first() -> None:
        for work in (world.recv(before, out=out, async_op=True), world.send(x, after, async_op=True)):
            work.wait()

    def requests() -> None:
        job.mpi.Request.Waitall([comm.Irecv(received, before), comm.Isend(sent, after)])

    calls: dict[str, tuple[Call, Call]] = {
        "broadcast": (lambda: world.broadcast(held, out=held), partial(comm.Bcast, both)),
        "reduce": (lambda: world.reduce(x, out=out), partial(comm.Reduce, sent, received)),
        "gather": (lambda: world.gather(shard, out=out), partial(comm.Gather, part, received)),
        "scatter": (lambda: world.scatter(None if rank else x, out=out), partial(comm.Scatter, sent, received)),
        "all_to_all": (lambda: world.all_to_all(x, out=out), partial(comm.Alltoall, sent, received)),
        "in place all_gather": (
            lambda: world.all_gather(own, out=out),
            partial(comm.Allgather, job.mpi.IN_PLACE, received),
        ),
        "send": {
            0: (lambda: world.send(x, 1), partial(comm.Send, sent, 1)),
            1: (lambda: world.recv(0, out=out), partial(comm.Recv, received, 0)),
        }.get(rank, (lambda: None, lambda: None)),
        "sendrecv": (
            lambda: world.sendrecv(x, after, before, out=out),
            partial(comm.Sendrecv, sent, after, 0, received, before),
        ),
        "async all_gather": (
            lambda: world.all_gather(shard, out=out, async_op=True).wait(),
            lambda: comm.Iallgather(part, received).Wait(),
        ),
        "async sendrecv": (lambda: world.sendrecv(x, after, before, out=out, async_op=True).wait(), requests),
        "async recv, then send": (receive_first, requests),
    }
    ours, peer = calls[name]
    return Case(
        [Contender("distcomm", ours, reset=reset), Contender("mpi4py", peer, reset=reset)],
        outputs,
        lambda found: all(map(np.array_equal, found, expected)),
        x.nbytes,
        floor=job.device.plain_copy(x.nbytes),
    )
