"""The rendezvous, subgroups, futures, and errors."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import distcomm as dc

pytestmark = pytest.mark.mpi


def test_ranks_come_from_mpi(world):
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (world.rank, world.size, "distcomm")
    assert dist.group.WORLD.name() == "distcomm"


def test_each_rendezvous_gives_an_empty_store_that_all_ranks_share(world):
    for _ in range(2):
        store, rank, size = next(dist.rendezvous("distcomm://"))
        assert store.add(f"visits of {rank}", 1) == 1
        store.set(f"from {rank}", str(rank * 7))
        assert [int(store.get(f"from {peer}")) for peer in range(size)] == [peer * 7 for peer in range(world.size)]


def test_a_world_size_that_is_not_mpis_is_refused(world):
    with pytest.raises(dc.DistcommError, match=f"of {world.size + 1}, but MPI for rank"):
        next(dist.rendezvous("distcomm://", rank=world.rank, world_size=world.size + 1))


@pytest.mark.gpu
def test_device_id_is_accepted(world):
    dist.destroy_process_group()
    dist.init_process_group("distcomm", init_method="distcomm://", device_id=torch.device("cuda", 0))
    x = torch.ones(2, device="cuda:0")
    dist.all_reduce(x, group=dist.new_group())
    assert x.tolist() == [world.size] * 2


def test_overlapping_subgroups(world, data):
    for members in [0, 1], list(range(1, world.size)), [world.size - 1]:
        group = dist.new_group(members)
        if world.rank in members:
            total, last = data(world.rank, 4), data(world.rank, 4)
            dist.all_reduce(total, group=group)
            dist.broadcast(last, src=members[-1], group=group)
            assert_close(total, sum(data(rank, 4) for rank in members))
            assert_close(last, data(members[-1], 4))


def test_only_members_need_make_a_subgroup(world):
    members = [0, world.size - 1]
    for _ in range(2 if world.rank in members else 0):
        group = dist.new_group(members, use_local_synchronization=True)
        found = [None, None]
        dist.all_gather_object(found, world.rank, group=group)
        assert found == members
        dist.destroy_process_group(group)


def test_new_group_names_the_member_that_never_came(world):
    if world.rank == 0:
        with pytest.raises(dc.CollectiveTimeout, match=r"ranks \[1\] did not call it") as caught:
            dist.new_group([0, 1], timeout=timedelta(seconds=0.1))
        assert caught.value.missing == [1]
    world.barrier()


def test_a_future_completes_without_wait_and_its_callback_may_communicate(world, data):
    def reduce_again(future):
        return dist.all_reduce(future.value()[0] * 2, async_op=True).get_future().wait()[0]

    if world.rank == 0:  # so that rank 0 adds its callback to a future that cannot have completed
        future = dist.all_reduce(data(0, 4), async_op=True).get_future().then(reduce_again)
        assert not future.done()
        world.barrier()
    else:
        world.barrier()
        future = dist.all_reduce(data(world.rank, 4), async_op=True).get_future().then(reduce_again)
    assert_close(future.wait(), sum(data(rank, 4) for rank in range(world.size)) * 2 * world.size)


def test_wait_honours_its_timeout_and_can_be_repeated(world):
    x = torch.ones(1)
    if world.rank == 0:
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(dist.DistBackendError, match="still pending"):
            work.wait(timedelta(seconds=0.05))
        assert not work.is_completed()
        world.barrier()
        work.wait(timedelta(seconds=60))
    else:
        world.barrier()
        dist.all_reduce(x)
    assert x.item() == world.size


def test_a_mismatch_is_raised_however_the_result_is_asked_for(world, data):
    x = data(0, 4 + world.rank)
    with pytest.raises(dc.MismatchError):
        dist.all_reduce(x)
    work = dist.all_reduce(x, async_op=True)
    with pytest.raises(RuntimeError, match="MismatchError"):
        work.get_future().wait()
    with pytest.raises(dc.MismatchError):
        work.wait()
    assert isinstance(work.exception(), dc.MismatchError)
    assert not work.is_success()
    assert_close(x, data(0, 4 + world.rank))
    dist.barrier()


def test_all_to_all_single_checks_each_split(world):
    """The total is right, so the data would fit, in the wrong places."""
    wrong = [2, 0] + [1] * (world.size - 2)
    with pytest.raises((ValueError, dc.DistcommError)):
        dist.all_to_all_single(torch.zeros(world.size), torch.ones(world.size), wrong, [1] * world.size)


def test_what_is_lacking_raises(world):
    x = torch.ones(2, dtype=torch.int32)
    with pytest.raises(ValueError, match="only with SUM or AVG"):
        dist.all_reduce(torch.eye(2).to_sparse(), dist.ReduceOp.MAX)
    with pytest.raises(NotImplementedError, match="any source"):
        dist.recv(x)
    with pytest.raises(ValueError, match="one tensor per rank"):
        dist.group.WORLD.allreduce([x, x.clone()])
    with pytest.raises(ValueError, match=f"the root is {world.size}"):
        dist.gather(x, dst=world.size)
    with pytest.raises(NotImplementedError, match="coalescing on a device"):
        dist.group.WORLD._start_coalescing(x.device)
    with pytest.raises(ValueError, match="pg_options"):
        dist.new_group(pg_options=object())
    assert x.tolist() == [1, 1]


def test_a_peers_bad_op_is_an_error_here_too(world):
    with pytest.raises(TypeError if world.rank == 0 else dc.PeerError, match="BAND needs integers"):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND if world.rank == 0 else dist.ReduceOp.SUM)
