"""On a GPU the backend only orders streams, as NCCL's does."""

import time

import pytest
import torch
import torch.distributed as dist
from support.kinds import KINDS
from support.streams import captured, stalled, user_stream
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"])]

CALLS = {
    "blocking": lambda x: dist.all_reduce(x),
    "wait": lambda x: dist.all_reduce(x, async_op=True).wait(),
    "future": lambda x: (
        dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0].mul_(1)).wait()
    ),
}


@pytest.mark.parametrize("way", CALLS)
def test_the_host_does_not_wait_for_the_gpu(world, data, device, way):
    with user_stream(KINDS["torch-cuda"]()) as stream:
        x, source = data(0, 999), data(world.rank, 999)
        CALLS[way](x)
        x.clone()
        with stalled(stream):
            CALLS[way](x.copy_(source))
            seen = x.clone()
        assert_close(seen, sum(data(rank, 999) for rank in range(world.size)))


@pytest.mark.parametrize("way", CALLS)
def test_calls_are_captured(world, data, device, way):
    x, gathered = data(0, 50), data(0, 50 * world.size)

    def job():
        CALLS[way](x)
        dist.all_gather_into_tensor(gathered, x)

    job()
    replay = captured(KINDS["torch-cuda"](), job)
    for turn in range(3):
        x.copy_(data(turn + world.rank, 50))
        replay()
        assert_close(gathered, sum(data(turn + rank, 50) for rank in range(world.size)).repeat(world.size))


def test_a_group_of_one_orders_the_stream_that_waits(world, data, device):
    alone, _ = dist.new_subgroups(1)
    x, source = data(0, 999), data(1, 999)
    dist.all_reduce(x.copy_(x).clone(), group=alone)
    with user_stream(KINDS["torch-cuda"]()) as stream:
        with stalled(stream):
            work = dist.all_reduce(x.copy_(source), group=alone, async_op=True)
            with torch.cuda.stream(torch.cuda.Stream()):
                work.wait()
                seen = x.clone()
            assert not work.is_completed()
        torch.cuda.synchronize()
    assert_close(seen, source)


def test_beside_pytorchs_own_nccl(world, data, device, monkeypatch):
    """Its calls and distcomm's are under way at once, while the ranks' hosts drift apart."""
    for name, value in {"HOSTID": f"rank{world.rank}", "SOCKET_IFNAME": "lo", "IB_DISABLE": "1"}.items():
        monkeypatch.setenv(f"NCCL_{name}", value)  # NCCL then takes the ranks for separate hosts.
    theirs, xs = dist.new_group(backend="nccl"), [data(world.rank, 999) for _ in range(20)]
    works = []
    for at, x in enumerate(xs):
        time.sleep(0.01 * (at % world.size == world.rank))
        works.append(dist.all_reduce(x, group=theirs if at % 2 else None, async_op=True))
        if at % 5 == 0:
            torch.cuda.synchronize()
    for work, x in zip(works, xs, strict=True):
        work.wait()
        assert_close(x, sum(data(rank, 999) for rank in range(world.size)))


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_communication_overlaps_the_backward_pass(world, data, device, wrapper):
    """The pass ends with a long kernel. The last layers' gradients must be reduced before that ends."""
    model = nn.Sequential(*(nn.Linear(512, 512, device=device) for _ in range(6)))
    if wrapper == "DDP":
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    else:
        mesh = init_device_mesh(device, (world.size,))
        *_, wrapped = (fully_shard(module, mesh=mesh) for module in (*model, model))

    def slow_down(module, inputs, output):
        output.register_hook(lambda _: torch.cuda._sleep(400_000_000))

    for _ in range(3):
        wrapped(data(0, 4, 512)).sum().backward()
    model[0].register_forward_hook(slow_down)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        loss = wrapped(data(0, 4, 512)).sum()
        world.barrier()
        loss.backward()
        torch.cuda.synchronize()
    (slow,) = (event for event in profile.events() if "spin_kernel" in event.name)
    folds = [event for event in profile.events() if "distcomm_fold" in event.name]
    assert len(folds) > 2 and slow.device_resource_id not in {fold.device_resource_id for fold in folds}
    assert min(fold.time_range.end for fold in folds) < slow.time_range.end
