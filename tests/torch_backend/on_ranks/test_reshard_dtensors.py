"""Group.reshard on DTensors, whose own meshes and placements are the layouts."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import distcomm as dc


def spread(whole, mesh, *placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


@pytest.mark.parametrize("async_op", [False, True])
def test_between_meshes(world, device, data, async_op):
    """DTensor cuts 4 rows for 3 ranks as 2, 2 and 0."""
    wholes = {"w": data(0, 4, 7), "b": data(1, 5)}
    everyone, some = DeviceMesh(device, range(world.size)), DeviceMesh(device, range(1, world.size))
    x = {name: spread(whole, everyone, Shard(0)) for name, whole in wholes.items()}
    wanted = {
        "w": spread(wholes["w"].bfloat16(), some, Shard(1)),
        "b": spread(wholes["b"].bfloat16(), some, Replicate()),
    }
    for lacks_out in (False, True):
        out = None if lacks_out and world.rank == 0 else {name: torch.zeros_like(each) for name, each in wanted.items()}
        result = world.reshard(x, dtype=torch.bfloat16, out=out, async_op=async_op)
        result = result.wait() if async_op else result
        assert result is out or result == {"w": None, "b": None}
        for name in out or ():  # Outside its mesh, `zeros_like` gives an empty tensor on the CPU.
            assert_close(out[name].to_local(), wanted[name].to_local(), check_device=world.rank > 0)
    assert_close(world.reshard(x, target=dc.Layout()), wholes)


def test_what_fsdp2_makes_of_tensor_parallel_weights(world, device, data):
    whole = data(0, 4 * world.size, 3)
    for grid in ([[rank] for rank in range(world.size)], [list(range(world.size))]):
        x = spread(whole, DeviceMesh(device, grid), _StridedShard(0, split_factor=len(grid[0])), Shard(0))
        assert_close(world.reshard(x, target=dc.Layout()), whole)


def test_partial_sums_are_refused(world, device, data):
    x = DTensor.from_local(data(0, 2), DeviceMesh(device, range(world.size)), [Partial()])
    with pytest.raises(ValueError, match=r'x\["p"\]: .*Partial'):
        world.reshard({"p": x}, target=dc.Layout())


def test_buffers_beside_dtensors(world, device, data):
    """A model's state has plain tensors too. Only they take the given layouts, also on ranks that pass no tree."""
    wholes = {"w": data(0, 5, 7), "norm": {"mean": data(1, 3)}}
    trainers, servers = [0], list(range(1, world.size))

    def state(ranks, placement):
        weight = spread(wholes["w"], DeviceMesh(device, ranks), placement)
        return {"w": weight, "norm": {"mean": wholes["norm"]["mean"].clone()}} if world.rank in ranks else None

    x, wanted = state(trainers, Shard(0)), state(servers, Shard(1))
    out = wanted and {"w": torch.zeros_like(wanted["w"]), "norm": {"mean": torch.zeros_like(data(1, 3))}}
    with pytest.raises(ValueError, match=r'x\["norm"\]\["mean"\] has no source: .* needs a Layout'):
        world.reshard(x, out=out)
    world.reshard(x, dc.Layout(ranks=trainers), dc.Layout(ranks=servers), out=out)
    if out:
        assert_close(out["w"].to_local(), wanted["w"].to_local())
        assert_close(out["norm"], wholes["norm"])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_wait_orders_the_stream_after_an_async_call(world, device, data):
    """The last rank's GPU is late, so the others would read their results before its pieces had come."""
    whole, mesh = data(0, 6, 6), DeviceMesh(device, range(world.size))
    x, wanted = spread(whole, mesh, Shard(0)), spread(whole, mesh, Shard(1))
    for cycles in (0, 400_000_000):
        out = torch.zeros_like(wanted)
        torch.cuda._sleep(cycles * (world.rank == world.size - 1))
        world.reshard(x, out=out, async_op=True).wait()
        assert_close(out.to_local().clone(), wanted.to_local())
