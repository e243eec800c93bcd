"""DDP, FSDP2, tensor parallelism and checkpoints, each against one process on the whole batch."""

import copy
import itertools
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

pytestmark = pytest.mark.mpi

ROWS = 12  # a whole number of rows for each of 2, 3 or 4 ranks


def make_model(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5)).to(device)


def train(model, device, rows=slice(None), steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, foreach=False)
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        inputs, targets = (torch.randn(ROWS, width, generator=generator)[rows].to(device) for width in (7, 5))
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
    return model


def my_rows():
    return slice(dist.get_rank(), None, dist.get_world_size())


def weights(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() + 0 for p in model.parameters()]


def assert_trained_as_one_process(model, device, **tolerances):
    assert_close(weights(model), weights(train(make_model(device), device)), **tolerances)


def shard_model(model, device, mesh=None, **options):
    mesh = mesh or init_device_mesh(device, (dist.get_world_size(),))
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh, **options)
    return model


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}, {"static_graph": True}],
    ids=["default", "small-bucket-views", "static"],
)
def test_ddp(options, world, device):
    model = DistributedDataParallel(make_model(device, seed=world.rank), **options)  # all start from rank 0's
    assert_trained_as_one_process(train(model, device, my_rows()), device)


def test_ddp_with_an_unused_parameter(device):
    model = make_model(device)
    model[1].unused = nn.Parameter(torch.ones(3, device=device))
    train(DistributedDataParallel(model, find_unused_parameters=True), device, my_rows())
    assert model[1].unused.grad is None
    del model[1].unused
    assert_trained_as_one_process(model, device)


def test_ddp_with_a_compression_hook(device):
    model = DistributedDataParallel(make_model(device), bucket_cap_mb=1e-4)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert_trained_as_one_process(train(model, device, my_rows()), device, rtol=0, atol=2e-3)


def test_ddp_join_with_uneven_inputs(world, device):
    model = DistributedDataParallel(make_model(device), find_unused_parameters=True)
    with model.join(divide_by_initial_world_size=False):
        train(model, device, steps=3 if world.rank == 1 else 1)
    assert_trained_as_one_process(model, device)


def test_ddp_raises_when_its_all_reduce_fails(world, device):
    """DDP reads a future from C++, where an error is easily lost and unreduced gradients would be used."""
    model = DistributedDataParallel(make_model(device))
    loss = model(torch.ones(1, 7, device=device)).sum()
    with pytest.raises(Exception, match="disagree"):
        loss.backward() if world.rank == 0 else dist.barrier()


@pytest.mark.parametrize("reshard_after_forward", [True, False])
def test_fsdp2(reshard_after_forward, device):
    model = shard_model(make_model(device), device, reshard_after_forward=reshard_after_forward)
    assert_trained_as_one_process(train(model, device, my_rows()), device)


def test_fsdp2_in_bfloat16(device):
    model = shard_model(make_model(device), device, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    assert_trained_as_one_process(train(model, device, my_rows()), device, rtol=0, atol=1e-2)


def test_fsdp2_with_its_own_divide_factor(world, device):
    """This is what needs PREMUL_SUM."""
    model, alone = shard_model(make_model(device), device), make_model(device)
    for module in model[0], model[2]:
        module.set_gradient_divide_factor(8)
    inputs = torch.linspace(-1, 1, ROWS * 7, device=device).view(ROWS, 7)
    model(inputs[my_rows()]).sum().backward()
    alone(inputs).sum().backward()
    assert_close([p.grad.full_tensor() * 8 for p in model.parameters()], [p.grad for p in alone.parameters()])


@pytest.mark.parametrize("replicated", [True, False])
def test_fsdp2_on_a_2d_mesh(replicated, world, device):
    shape = (world.size, 1) if replicated else (1, world.size)
    model = shard_model(make_model(device), device, init_device_mesh(device, shape, mesh_dim_names=("copy", "shard")))
    assert_trained_as_one_process(train(model, device, my_rows()), device)


def test_tensor_parallel(world, device):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(make_model(device), init_device_mesh(device, (world.size,)), plan)
    assert_trained_as_one_process(train(model, device), device)


def test_dtensor_redistributes(world, device, data):
    mesh, whole = init_device_mesh(device, (world.size,)), data(0, 7, 5)
    for before, after in itertools.permutations([Shard(0), Shard(1), Replicate()], 2):
        moved = distribute_tensor(data(world.rank, 7, 5), mesh, [before]).redistribute(mesh, [after])
        assert_close(
            moved.to_local() + 0, whole.chunk(world.size, after.dim)[world.rank] if after.is_shard() else whole
        )
    partial = DTensor.from_local(data(world.rank, 7, 5), mesh, [Partial()])
    total = sum(data(rank, 7, 5) for rank in range(world.size))
    assert_close(partial.redistribute(mesh, [Shard(0)]).full_tensor() + 0, total)


@pytest.mark.parametrize("in_background", [False, True], ids=["save", "async_save"])
def test_checkpoint(in_background, world, device, tmp_path):
    folder = world.broadcast_object(tmp_path / "checkpoint")
    model = train(shard_model(make_model(device), device), device, my_rows())
    if in_background:
        saving = dcp.async_save(model.state_dict(), checkpoint_id=folder, process_group=dist.new_group())
        train(model, device, my_rows())
        saving.result()
    else:
        dcp.save(model.state_dict(), checkpoint_id=folder)

    for restored in shard_model(make_model(device, seed=5), device), make_model(device, seed=5):
        dcp.load(restored.state_dict(), checkpoint_id=folder)
        assert_trained_as_one_process(restored, device)


def test_zero_example(world, device):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "zero.py"))
    model, losses = example["train"](world, torch.device(device))

    # One process: the same bfloat16 passes over each rank's rows, with whole float32 weights and PyTorch's clipping.
    master = example["make_model"]().to(device)
    optimizer = torch.optim.AdamW(master.parameters(), lr=example["RATE"])
    expected_losses, norms = [], []
    for inputs, targets in example["batches"](device):
        rounded = copy.deepcopy(master).bfloat16()
        parts = zip(inputs.tensor_split(world.size), targets.tensor_split(world.size), strict=True)
        terms = [example["loss_term"](rounded, *part) for part in parts]
        grads = [torch.autograd.grad(term, list(rounded.parameters())) for term in terms]
        for param, *ranks_grads in zip(master.parameters(), *grads, strict=True):
            param.grad = sum(grad.float() for grad in ranks_grads)
        norms.append(nn.utils.clip_grad_norm_(master.parameters(), example["MAX_NORM"]))
        optimizer.step()
        expected_losses.append(sum(term.item() for term in terms))

    assert min(norms) < example["MAX_NORM"] < max(norms)
    assert losses[-1] < losses[0] / 4
    assert losses == pytest.approx(expected_losses, rel=2e-3)
    assert_close(weights(model), weights(master.bfloat16()), rtol=2**-6, atol=2e-3)
