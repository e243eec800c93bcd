"""What scripts that were written for gloo or NCCL expect of a backend."""

import copy
import functools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import distcomm as dc

INTEGER_OPS = {
    "AVG": lambda terms: sum(terms).div(len(terms), rounding_mode="trunc"),
    "BAND": functools.partial(functools.reduce, torch.bitwise_and),
    "BOR": functools.partial(functools.reduce, torch.bitwise_or),
    "BXOR": functools.partial(functools.reduce, torch.bitwise_xor),
}


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("name", INTEGER_OPS)
def test_ops_on_integers(world, device, name, async_op):
    terms = [
        torch.randint(-99, 99, (world.size, 2, 3), generator=torch.Generator().manual_seed(rank)).to(device)
        for rank in range(world.size)
    ]
    own, expected, op = terms[world.rank], INTEGER_OPS[name](terms), getattr(ReduceOp, name)

    def call(collective, *arguments, **options):
        work = collective(*arguments, op=op, async_op=async_op, **options)
        if async_op:
            work.get_future().wait()
            work.wait()

    call(dist.all_reduce, everywhere := own.clone())
    call(dist.reduce, on_root := own.clone(), dst=1)
    call(dist.reduce_scatter, listed := torch.zeros_like(own[0]), list(own))
    call(dist.reduce_scatter_tensor, single := torch.zeros_like(own[0]), own.flatten(0, 1))
    assert_close(everywhere, expected)
    assert_close(on_root, expected if world.rank == 1 else own)
    assert_close([listed, single], [expected[world.rank]] * 2)


@pytest.mark.parametrize(("usual", "odd"), [("SUM", "AVG"), ("BAND", "BOR")])
def test_ranks_that_differ_in_such_an_op(world, usual, odd):
    with pytest.raises((dc.DistcommError, ValueError)):
        dist.all_reduce(torch.ones(2, dtype=torch.int64), getattr(ReduceOp, usual if world.rank else odd))


def gradients(model, inputs):
    """Those of the mean of the losses."""
    for x in inputs:
        (model(x).square().sum() / len(inputs)).backward()
    return [parameter.grad for parameter in model.parameters()]


def test_sparse_gradients(world, device):
    torch.manual_seed(0)
    model = torch.nn.Embedding(20, 3, sparse=True, device=device)
    inputs = [torch.arange(rank, 3 * rank, device=device) % 5 for rank in range(world.size)]  # Rank 0 has none.
    (expected,) = gradients(copy.deepcopy(model), inputs)
    (found,) = gradients(DistributedDataParallel(model), [inputs[world.rank]])
    assert found.is_sparse
    assert_close(found.to_dense(), expected.to_dense())


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_a_compiled_model(world, device, data, wrapper):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3)).to(device)
    inputs = [data(rank, 2, 4) / 8 for rank in range(world.size)]
    expected = gradients(copy.deepcopy(model), inputs)
    if wrapper == "DDP":
        wrapped = DistributedDataParallel(model)
    else:
        wrapped = fully_shard(model, mesh=init_device_mesh(device, (world.size,)))
    compiled = torch.compile(wrapped, backend="aot_eager")
    for _ in range(3):
        model.zero_grad()
        found = gradients(compiled, [inputs[world.rank]])
    assert_close([grad if wrapper == "DDP" else grad.full_tensor() for grad in found], expected)
    torch.compiler.reset()


def test_a_compiled_function_that_calls_collectives(world, device):
    def step(x):
        doubled, gathered = x * 2, x.new_empty(2 * world.size)
        dist.all_reduce(doubled)
        dist.all_gather_into_tensor(gathered, doubled + 1)
        dist.broadcast(gathered, 0)
        return gathered - 1

    found = torch.compile(step, backend="aot_eager")(torch.ones(2, device=device))
    assert found.tolist() == [2 * world.size] * 2 * world.size
    torch.compiler.reset()


def test_tensors_without_data(world):
    if world.rank == 0:  # Nothing travels, so the other ranks need not take part.
        dist.all_reduce(torch.empty(3, device="meta"))
        dist.broadcast(torch.empty(3, device="meta"), 0, async_op=True).wait()
        with FakeTensorMode():
            dist.all_gather_into_tensor(torch.empty(3 * world.size), torch.empty(3))
    dist.all_reduce(x := torch.ones(1))
    assert x == world.size


def test_collectives_show_in_the_profiler(world):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        dist.all_reduce(torch.ones(5, 2))
        dist.barrier()
    events = {event.name: event.input_shapes for event in profile.events()}
    assert events["distcomm:all_reduce"] == [[5, 2]] and "distcomm:barrier" in events


def test_gather_into_one_tensor(world, data):
    options = dist.GatherOptions()
    options.rootRank, whole = 1, torch.zeros_like(data(0, world.size, 3) if world.rank == 1 else data(0, 0))
    dist.group.WORLD.gather_single(whole, data(world.rank, 3), options).wait()
    if world.rank == 1:
        assert_close(whole, torch.stack([data(rank, 3) for rank in range(world.size)]))


def test_a_timeout_that_is_set_later(world):
    group = dist.new_group(timeout=timedelta(seconds=0.5))
    group.set_timeout(timedelta(seconds=60))
    time.sleep(0.8 * (world.rank == 1))
    dist.all_reduce(x := torch.ones(1), group=group)
    assert x == world.size


# The base class does these by itself, or hands them to a method that the backend has.
INHERITED = {
    *("rank", "size", "name", "_id", "_backend_id", "_get_backend_name", "_set_group_name", "_set_group_desc"),
    *("_register_backend", "_set_default_backend", "_has_hooks", "boxed", "unbox", "_pybind11_conduit_v1_"),
}


def test_every_method_of_a_process_group_is_implemented_or_refused():
    methods = {name for name in vars(dist.ProcessGroup) if callable(getattr(dist.ProcessGroup, name))}
    unknown = methods - INHERITED - set(vars(type(dist.group.WORLD))) - {"BackendType"}
    assert not {name for name in unknown if not name.startswith("__")}
