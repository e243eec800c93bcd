"""Each torch.distributed call, against the answer computed locally."""

import contextlib
import tracemalloc

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as differentiable
from torch.distributed import ReduceOp
from torch.testing import assert_close

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore::FutureWarning")]  # 2.13 renames calls of 2.11


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def call(request):
    def make(collective, *args, **kwargs):
        work = collective(*args, async_op=request.param, **kwargs)
        if request.param:
            assert work.wait()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            assert work.is_completed()

    return make


def everyones(data, *shape, **options):
    return [data(rank, *shape, **options) for rank in range(dist.get_world_size())]


def test_all_reduce_with_each_op(world, data, call):
    terms = torch.stack(everyones(data, 5, 3))
    for op, expected in [
        (ReduceOp.SUM, terms.sum(0)),
        (ReduceOp.AVG, terms.mean(0)),
        (ReduceOp.PRODUCT, terms.prod(0)),
        (ReduceOp.MIN, terms.amin(0)),
        (ReduceOp.MAX, terms.amax(0)),
        (dist._make_nccl_premul_sum(0.25), terms.sum(0) / 4),
        (dist._make_nccl_premul_sum(terms.new_tensor([0.5])), terms.sum(0) / 2),
    ]:
        x = terms[world.rank].clone()
        call(dist.all_reduce, x, op)
        assert_close(x, expected)


def test_all_reduce_with_each_dtype(world, data):
    for dtype in torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.complex64:
        x = data(world.rank, 7, dtype=dtype)
        dist.all_reduce(x)
        assert_close(x, sum(everyones(data, 7)).to(dtype))


def test_all_reduce_into_a_column(world, data):
    x, expected = data(world.rank, 4, 3), data(world.rank, 4, 3)
    expected[:, 1] = sum(everyones(data, 4, 3))[:, 1]
    dist.all_reduce(x[:, 1])
    assert_close(x, expected)


def test_autograd_does_not_see_a_collective(world, data):
    weight = data(world.rank, 4).requires_grad_()
    saved = weight.exp()
    dist.all_reduce(saved, ReduceOp.MAX)
    dist.broadcast(weight, 0)
    saved.sum().backward()
    assert_close(weight, data(0, 4))
    assert_close(weight.grad, torch.stack(everyones(data, 4)).amax(0).exp())


def test_inference_mode(world, data, call):
    with torch.inference_mode():
        x = data(world.rank, 4)
        call(dist.all_reduce, x)
    assert_close(x, sum(everyones(data, 4)))


def test_rooted_calls(world, data, call):
    root, pieces = world.size - 1, everyones(data, 2, 3)
    is_root = world.rank == root

    x = pieces[world.rank].clone()
    call(dist.broadcast, x, root)
    assert_close(x, pieces[root])

    x = pieces[world.rank].clone()
    call(dist.reduce, x, root)
    assert_close(x, sum(pieces) if is_root else pieces[world.rank])

    gathered = [torch.zeros_like(x) for _ in pieces] if is_root else None
    call(dist.gather, pieces[world.rank], gathered, root)
    assert_close(gathered, pieces if is_root else None)

    x.zero_()
    call(dist.scatter, x, pieces if is_root else None, root)
    assert_close(x, pieces[world.rank])


def test_all_gather(world, data, call):
    uneven = [data(rank, rank, 2) for rank in range(world.size)]
    found = [torch.zeros_like(piece) for piece in uneven]
    call(dist.all_gather, found, uneven[world.rank])
    assert_close(found, uneven)

    pieces = everyones(data, 2, 3)
    for expected in torch.cat(pieces), torch.stack(pieces):
        found = torch.zeros_like(expected)
        call(dist.all_gather_into_tensor, found, pieces[world.rank])
        assert_close(found, expected)

    in_place = torch.zeros_like(expected)
    call(dist.all_gather_into_tensor, in_place, in_place[world.rank].copy_(pieces[world.rank]))
    assert_close(in_place, expected)


def test_reduce_scatter(world, data, call):
    x, total = data(world.rank, world.size, 4), sum(everyones(data, world.size, 4))[world.rank]
    for op, expected in (ReduceOp.SUM, total), (dist._make_nccl_premul_sum(0.5), total / 2):
        for collective, given in (dist.reduce_scatter, list(x)), (dist.reduce_scatter_tensor, x):
            found = torch.zeros_like(total)
            call(collective, found, given, op)
            assert_close(found, expected)
    assert_close(x, data(world.rank, world.size, 4))


def test_all_to_all(world, data, call):
    def piece(source, to):
        return data(source * world.size + to, (source + 2 * to) % 3, 2)

    sent = [piece(world.rank, to) for to in range(world.size)]
    expected = [piece(source, world.rank) for source in range(world.size)]
    found = [torch.zeros_like(tensor) for tensor in expected]
    call(dist.all_to_all, found, sent)
    assert_close(found, expected)

    found = torch.zeros_like(torch.cat(expected))
    call(dist.all_to_all_single, found, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    assert_close(found, torch.cat(expected))

    found = found.new_zeros(world.size, 2)
    call(dist.all_to_all_single, found, data(world.rank, 2 * world.size))
    assert_close(found, torch.stack(everyones(data, 2 * world.size)).chunk(world.size, dim=1)[world.rank])


@pytest.mark.parametrize("device", ["cpu"])
def test_in_place_calls_take_no_copy(world, data, call):
    """DDP's and FSDP2's calls. distcomm would copy an overlapping input into NumPy's memory, which is traced."""
    whole = data(world.rank, world.size * 2**20)
    mine = whole.chunk(world.size)[world.rank]
    tracemalloc.start()
    try:
        call(dist.all_reduce, whole)
        call(dist.broadcast, whole, 0)
        call(dist.reduce_scatter_tensor, mine, whole, ReduceOp.AVG)
        call(dist.all_gather_into_tensor, whole, mine)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_close(whole, sum(everyones(data, len(whole))))
    assert peak < mine.nbytes / 2


def test_coalesced_calls(world, data):
    tensors = [data(world.rank, 3), data(world.rank, 2, 2)]
    found = [[torch.zeros_like(tensor) for tensor in tensors] for _ in range(world.size)]
    dist.all_gather_coalesced(found, tensors)
    assert_close(found, [[data(rank, 3), data(rank, 2, 2)] for rank in range(world.size)])

    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert_close(tensors, [sum(everyones(data, 3)), sum(everyones(data, 2, 2))])


def test_ring_of_batched_sends(world, data):
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    sent = data(world.rank, 2**20)
    found = torch.zeros_like(sent)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, found, before)]):
        work.wait()
    assert_close(found, data(before, 2**20))


def test_tags_keep_messages_apart(world, data):
    if world.rank == 0:
        for work in [dist.isend(data(tag, 5), 1, tag=tag) for tag in (1, 2)]:
            work.wait()
    elif world.rank == 1:
        for tag in 2, 1:
            found = data(0, 5)
            assert dist.recv(found, 0, tag=tag) == 0
            assert_close(found, data(tag, 5))


def test_object_collectives(world):
    objects = [{"rank": rank, "text": "é" * 50 * rank} for rank in range(world.size)]
    found = [None] * world.size
    dist.all_gather_object(found, objects[world.rank])
    assert found == objects

    found = [None] * world.size if world.rank == 1 else None
    dist.gather_object(objects[world.rank], found, dst=1)
    assert found == (objects if world.rank == 1 else None)

    found = [None]
    dist.scatter_object_list(found, objects if world.rank == 1 else None, src=1)
    assert found == [objects[world.rank]]

    dist.broadcast_object_list(found, src=1)
    assert found == [objects[1]]

    if world.rank == 0:
        dist.send_object_list(["sent"], dst=1)
    elif world.rank == 1:
        dist.recv_object_list(found, src=0)
        assert found == ["sent"]


def test_functional_collectives(world, data):
    """These reach the backend from C++."""
    group, rows = dist.group.WORLD, everyones(data, world.size, 2)
    x = rows[world.rank]
    assert_close(funcol.all_reduce(x, "avg", group) + 0, sum(rows) / world.size)
    assert_close(funcol.broadcast(x, 1, group) + 0, rows[1])
    assert_close(funcol.all_gather_tensor(x, 0, group) + 0, torch.cat(rows))
    assert_close(funcol.reduce_scatter_tensor(x, "sum", 0, group)[0] + 0, sum(rows)[world.rank])
    assert_close(funcol.all_to_all_single(x, None, None, group) + 0, torch.stack(rows)[:, world.rank])

    lazy = funcol.all_reduce(x, "sum", group)
    dist.all_reduce(lazy)
    assert_close(lazy + 0, sum(rows) * world.size)


def test_dtensors_all_to_all(world, data):
    """What DTensor calls on a GPU to shard along another axis. On a CPU it would gather instead."""
    whole = data(0, 2 * world.size, 3 * world.size)
    rows = whole.chunk(world.size, 0)[world.rank]
    columns = torch.ops._dtensor.shard_dim_alltoall(rows, 0, 1, dist.group.WORLD.group_name)
    assert_close(columns, whole.chunk(world.size, 1)[world.rank])


def blocking(x):
    dist.all_reduce(x)
    return x * 2


def behind_an_async_call(x):
    earlier = dist.all_reduce(torch.ones(2**20), async_op=True)
    doubled = blocking(x)
    earlier.wait()
    return doubled


def waited_for(x):
    dist.all_reduce(x, async_op=True).wait()
    return x * 2


def in_a_callback(x):
    return dist.all_reduce(x, async_op=True).get_future().then(lambda future: future.value()[0] * 2).wait()


def future_of_a_blocking_call(x):
    options = dist.AllreduceOptions()
    options.asyncOp = False
    return dist.group.WORLD.allreduce([x], options).get_future().wait()[0] * 2


@pytest.mark.parametrize(
    "twice_the_sum", [blocking, behind_an_async_call, waited_for, in_a_callback, future_of_a_blocking_call]
)
def test_a_call_follows_what_came_before(twice_the_sum, world, device):
    """On a GPU, that is a slow kernel on a stream other than the default."""
    x = torch.zeros(2**20, device=device)
    for step in range(1, 4):
        if x.is_cuda:
            torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()) if x.is_cuda else contextlib.nullcontext():
            if x.is_cuda:
                torch.cuda._sleep(50_000_000)
            assert (twice_the_sum(x.fill_(step)) == 2 * step * world.size).all()


DIFFERENTIABLE = {
    # name: (the call, what it gives on `rank` as a function of all ranks' inputs)
    "all_reduce": (differentiable.all_reduce, lambda xs, rank: xs.sum(0)),
    "broadcast": (lambda x: differentiable.broadcast(x.clone(), 1), lambda xs, rank: xs[1]),
    "all_gather": (lambda x: torch.stack(differentiable.all_gather(x)), lambda xs, rank: xs),
    "reduce_scatter": (
        lambda x: differentiable.reduce_scatter(torch.empty_like(x[0]), list(x)),
        lambda xs, rank: xs.sum(0)[rank],
    ),
    "all_to_all": (
        lambda x: torch.stack(differentiable.all_to_all([torch.empty_like(row) for row in x], list(x))),
        lambda xs, rank: xs[:, rank],
    ),
    "all_to_all_single": (
        lambda x: differentiable.all_to_all_single(torch.empty_like(x), x),
        lambda xs, rank: xs[:, rank],
    ),
    "scatter": (lambda x: differentiable.scatter(list(x), 1), lambda xs, rank: xs[1, rank]),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_flow_through_a_collective(name, world, data):
    collective, model = DIFFERENTIABLE[name]
    xs = torch.stack(everyones(data, world.size, 3)).requires_grad_()
    sum((rank + 1) * model(xs, rank).square().sum() for rank in range(world.size)).backward()

    x = xs[world.rank].detach().requires_grad_()
    y = collective(x)
    ((world.rank + 1) * y.square().sum()).backward()
    assert_close(y, model(xs, world.rank))
    assert_close(x.grad, xs.grad[world.rank])
