"""Gradients, against those of the sum of all ranks' losses in one process.

Every call is linear, and so is the loss. An element's gradient is therefore the NumPy model's loss for an input that is
1 at that element and 0 elsewhere.
"""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import model, resharding
from support.data import Batch, leaves, tree_map
from support.kinds import assert_same, tensors_of
from support.ranks import assert_still_works
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import distcomm as dc

pytestmark = pytest.mark.mpi


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def arrays_of(tree):
    return [leaf.values if isinstance(leaf, Batch) else leaf for leaf in leaves(tree)]


def weights_like(result, rank):
    return [np.random.default_rng([rank, at]).normal(size=y.shape) for at, y in enumerate(arrays_of(result))]


def check(world, device, make, call, expect, marked=lambda rank, at: True, used=lambda rank, at: True):
    """`make(rank)` gives zeros, and `expect(rank's model, all inputs)` a result. `at` is a tensor's place."""
    xs = [make(rank) for rank in range(world.size)]
    ranks = [model.Rank(rank, world.size, None) for rank in range(world.size)]
    weights = [weights_like(expect(rank, xs), at) for at, rank in enumerate(ranks)]

    def total_loss():
        return sum(
            (weight * y).sum()
            for rank in range(world.size)
            for at, (weight, y) in enumerate(zip(weights[rank], arrays_of(expect(ranks[rank], xs)), strict=True))
            if used(rank, at)
        )

    expected = [np.zeros(x.shape) for x in arrays_of(xs[world.rank])]
    for x, gradient in zip(arrays_of(xs[world.rank]), expected, strict=True):
        for index in np.ndindex(x.shape):
            x[index] = 1
            gradient[index] = total_loss()
            x[index] = 0

    for rank, tree in enumerate(xs):
        for at, x in enumerate(arrays_of(tree)):
            x[...] = np.random.default_rng([rank, at]).integers(9, size=x.shape)

    def as_torch(x):
        if isinstance(x, Batch):
            return dc.Ragged.from_lengths(as_torch(x.values), x.lengths)
        return torch.tensor(x, device=device)

    for _ in range(2):  # The second call finds its plans in the cache.
        x = tree_map(as_torch, xs[world.rank])
        inputs = [each.requires_grad_(marked(world.rank, at)) for at, each in enumerate(tensors_of(x))]
        result = call(x)
        for found, wanted in zip(tensors_of(result), arrays_of(expect(ranks[world.rank], xs)), strict=True):
            np.testing.assert_allclose(found.detach().cpu().numpy(), wanted, strict=True)
        terms = zip(weights[world.rank], tensors_of(result), strict=True)
        sum((as_torch(weight) * y).sum() for at, (weight, y) in enumerate(terms) if used(world.rank, at)).backward()
        for at, (each, gradient) in enumerate(zip(inputs, expected, strict=True)):
            assert_close(each.grad, as_torch(gradient) if marked(world.rank, at) else None)


def alike(rank):
    return {"a": np.zeros((5, 2)), "b": [np.zeros((1, 3)), np.zeros((0, 2))]}


def uneven(rank):
    """Rank 1 has an empty piece."""
    return {"a": np.zeros(((2, 0, 3)[rank % 3], 2)), "b": [np.zeros((rank + 1, 3))]}


def ragged(rank):
    lengths = [2, 0, rank + 1, 1]
    return [Batch(np.zeros((sum(lengths), 2)), lengths)]


COLLECTIVES = [
    ("all_reduce", alike, {}),
    ("all_reduce", alike, {"op": "mean"}),
    ("reduce_scatter", alike, {}),
    ("reduce_scatter", alike, {"op": "mean", "axis": None}),
    ("reduce_scatter", alike, {"axis": -1}),
    ("all_gather", uneven, {}),
    ("all_gather", uneven, {"axis": None}),
    ("all_gather", alike, {"axis": -1, "stack": True}),
    ("all_gather", alike, {"axis": 1}),
    ("all_gather", ragged, {}),
    ("all_to_all", uneven, {}),
    ("all_to_all", uneven, {"split_axis": 1}),
    ("all_to_all", alike, {"concat_axis": -1}),
    ("all_to_all", uneven, {"split_axis": None, "concat_axis": None}),
    ("all_to_all", uneven, {"split_axis": 1, "concat_axis": None}),
    ("all_to_all", ragged, {}),
    ("broadcast", alike, {}),
    ("scatter", alike, {"axis": 1}),
    ("scatter", alike, {"axis": None}),
    ("shard", uneven, {}),
    ("shard", uneven, {"axis": None}),
    ("shard", ragged, {}),
]
PATTERNS = {
    "all": {},
    "one rank": {"marked": lambda rank, at: rank == 0 and at == 0},
    "unused results": {"used": lambda rank, at: at == 0},
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("name", "make", "options"), COLLECTIVES)
def test_collectives(world, device, name, make, options, pattern):
    if name == "shard" and pattern != "all":
        pytest.skip("it is local, so other ranks do not matter")
    call, expect = lambda x: getattr(world, name)(x, **options), lambda rank, xs: getattr(rank, name)(xs, **options)
    check(world, device, make, call, expect, **PATTERNS[pattern])


@pytest.mark.parametrize("name", ["broadcast", "scatter", "all_gather"])
@pytest.mark.parametrize("make", [alike, ragged])
def test_ranks_that_pass_none(world, device, name, make):
    root = world.size - 1
    options = {} if name == "all_gather" else {"root": root}
    call, expect = lambda x: getattr(world, name)(x, **options), lambda rank, xs: getattr(rank, name)(xs, **options)
    check(world, device, lambda rank: make(rank) if rank == root else None, call, expect)


def test_each_rank_has_its_own_sizes(world, device):
    sizes = [[(rank + to) % 3 for to in range(world.size)] for rank in range(world.size)]
    check(
        world,
        device,
        lambda rank: np.zeros((sum(sizes[rank]), 2)),
        lambda x: world.all_to_all(x, sizes=sizes[world.rank]),
        lambda rank, xs: rank.all_to_all(xs, sizes_by_rank=sizes),
    )


def test_dicts_in_another_order(world, device):
    names = ["a", "b"][:: -1 if world.rank else 1]
    x = {name: torch.ones(2, device=device, requires_grad=True) for name in names}
    y = world.all_reduce(x)
    (y["a"] + 10 * y["b"]).sum().backward()
    assert [x[name].grad.tolist() for name in "ab"] == [[world.size] * 2, [10 * world.size] * 2]


def pair(rank):
    return [np.zeros((2, 3)), np.zeros((2, 3))]


KERNELS = [
    ("concat", pair, (-1,)),
    ("concat", pair, (None,)),
    ("concat", lambda rank: ragged(0) + ragged(1), (0,)),
    ("concat_by_numel", lambda rank: [np.zeros((2, 3)), np.zeros(()), np.zeros(0)], ()),
    ("split_by_numel", lambda rank: np.zeros((2, 3)), ([(1, 2), (), (3,)],)),
    ("stack", pair, (-1,)),
    ("unstack", pair, (1,)),
    ("split", pair, ([1, 0, -1], 1)),
    ("split", pair, (3, None)),
    ("split", ragged, (2, 0)),
    ("tile", alike, ((2, 1, 3),)),
    ("tile", pair, (0,)),
    ("repeat", alike, (3, -2)),
    ("repeat", pair, (2, None)),
    ("tile_grad", lambda rank: np.zeros((2, 6)), ((3,), (2, 2))),
    ("sequence_concat", lambda rank: ragged(0) + ragged(1), ()),
]


@pytest.mark.parametrize(("name", "make", "arguments"), KERNELS)
def test_kernels(world, device, name, make, arguments):
    call, expect = getattr(dc, name), getattr(model, name)
    check(world, device, make, lambda x: call(x, *arguments), lambda rank, xs: expect(xs[rank.rank], *arguments))


def test_sequence_split(world, device):
    like = ragged(0) + ragged(1)
    batches = [dc.Ragged.from_lengths(batch.values, batch.lengths) for batch in like]
    call, expect = lambda x: dc.sequence_split(x, batches), lambda rank, xs: model.sequence_split(xs[rank.rank], like)
    check(world, device, lambda rank: model.sequence_concat(like), call, expect)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("collectives", [1, 2])
def test_pipelines(world, device, collectives, pattern):
    pipeline = dc.Pipeline(world).stack().repeat(2, 1).all_gather(axis=1)

    def gathered(rank, xs):
        return rank.all_gather([model.repeat(model.stack(x), 2, 1) for x in xs], axis=1)

    def expect(rank, xs):
        whole = gathered(rank, xs)
        return model.unstack(whole if collectives == 1 else rank.reduce_scatter([whole] * world.size, axis=2))

    pipeline = pipeline if collectives == 1 else pipeline.reduce_scatter(axis=2)
    check(world, device, pair, pipeline.unstack(), expect, **PATTERNS[pattern])


@given(data=st.data())
def test_reshard(world, data):
    shape = data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=3).map(tuple))
    axes, orders = st.sampled_from([None, *range(len(shape))]), st.permutations(range(world.size))
    axis, holders = data.draw(axes), data.draw(orders)[: data.draw(st.integers(1, world.size))]
    source = dc.Layout(axis, ranks=holders, shape=shape if axis is None else None)
    target = dc.Layout(data.draw(axes), ranks=data.draw(orders))
    weights, cut = np.random.default_rng(0).normal(size=shape), resharding.uneven(1)

    expected = resharding.piece(weights, source, world.rank, world.size, cut=cut)
    x = None if expected is None else torch.zeros(expected.shape, dtype=torch.float64, requires_grad=True)
    y = world.reshard({"x": x}, source, target)["x"]
    y.backward(torch.tensor(resharding.piece(weights, target, world.rank, world.size)))
    assert_same(x if x is None else x.grad, expected)


def test_a_cast_is_undone_before_the_sum(world, device):
    x = torch.ones(3, device=device, requires_grad=True)
    y = world.all_gather([x, torch.arange(2, device=device)], dtype=torch.bfloat16)
    assert y[0].dtype == torch.bfloat16 and not y[1].requires_grad
    y[0].backward(torch.full_like(y[0], 1 if world.rank else 512))
    assert x.grad.tolist() == [511 + world.size] * 3


def test_one_node_serves_a_tree(world, device):
    marks = [True, False, world.rank == 0]
    y = world.all_reduce([torch.ones(2, device=device, requires_grad=mark) for mark in marks])
    assert [each.requires_grad for each in y] == [True, False, True]
    assert y[0].grad_fn is y[2].grad_fn


def checkpointed(reentrant):
    return lambda layer: lambda x: checkpoint(layer, x, use_reentrant=reentrant)


@pytest.mark.parametrize(
    "wrap",
    [checkpointed(True), checkpointed(False), lambda layer: torch.compile(layer, backend="aot_eager")],
    ids=["reentrant checkpoint", "checkpoint", "compile"],
)
def test_wrapped_layers(world, device, wrap):
    x = torch.full((2,), world.rank + 1.0, device=device, requires_grad=True)
    wrap(lambda x: dc.tile(world.all_gather(x * x), 2).sin())(x).sum().backward()
    assert_close(x.grad, (2 * world.size * (x * x).cos() * 2 * x).detach())


def test_autocast(world, device):
    weight = torch.ones(2, 2, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = world.all_reduce(torch.ones(3, 2, device=device) @ weight)
    assert y.dtype == torch.bfloat16
    y.sum().backward()
    assert_close(weight.grad, torch.full_like(weight, 3 * world.size))


def test_gradients_that_have_no_memory_or_are_sparse(world):
    x = torch.ones(2, 2, requires_grad=True)
    dc.tile(world.all_reduce(x), 2).sgn().sum().backward()
    world.all_reduce(x).sgn().sum().backward()
    torch.nn.functional.embedding(torch.tensor([1]), world.all_reduce(x), sparse=True).sum().backward()
    assert x.grad.tolist() == [[0, 0], [world.size] * 2]


def test_a_step_frees_its_tensors_without_the_collector(world):
    def step():
        x, bystander = torch.ones(2, requires_grad=world.rank == 0) * 2, torch.ones(2)
        y = dc.tile(world.all_reduce(x), 2)
        (part,) = dc.sequence_split(dc.Ragged(y[:2], [0, 2]), like=[dc.Ragged(bystander, [0, 2])])
        return part, [weakref.ref(tensor) for tensor in (x, bystander)]

    step()
    gc.disable()
    try:
        part, references = step()
        assert [reference() for reference in references] == [None, None] and part.values.requires_grad
    finally:
        gc.enable()


def test_views_of_shards(world):
    x = torch.ones(2 * world.size, requires_grad=True)
    world.shard(x, copy=False).sum().backward()
    assert x.grad.tolist() == [float(at // 2 == world.rank) for at in range(len(x))]


def test_second_derivatives(world):
    x = torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: dc.Pipeline().repeat(2, 0).unstack().stack(1).tile(2)(x) ** 2, x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(world.all_reduce(x).square().sum(), x, create_graph=True)
    assert_still_works(world)


def test_calls_that_cannot_record(world):
    x = torch.ones(world.size, requires_grad=True)
    for call in (
        lambda: world.all_reduce(x, "max"),
        lambda: world.all_reduce(x, out=torch.empty(world.size)),
        lambda: world.all_reduce(x, async_op=True).wait(),
        lambda: world.shard(x, async_op=True).wait(),
        lambda: world.gather(x),
        lambda: world.all_gather_list(x),
        lambda: world.reshard(x, dc.Layout(0), dc.Layout(0, halo=1)),
        lambda: dc.Pipeline(world).all_reduce().bind(x),
        lambda: dc.Pipeline(world).all_reduce().all_reduce("min")(x),
        lambda: dc.concat([np.ones(1, np.float32), x]),
    ):
        with pytest.raises(ValueError, match=r"requires? grad"):
            call()
    assert_still_works(world)


def test_ranks_that_cannot_join(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    x, first = torch.ones(2, requires_grad=world.rank == 0), world.rank == 0
    with torch.set_grad_enabled(first), pytest.raises(ValueError, match="on rank 1 grad mode is off"):
        world.all_reduce(x)
    with pytest.raises(ValueError, match=r"#\d+: x requires grad, but on rank 1 it is no PyTorch tensor"):
        world.all_reduce(x if first else x.numpy())
    with pytest.raises((ValueError, dc.PeerError), match=r"requires grad on ranks? [0-9]"):
        world.all_reduce(x, out=None if first else x)
    with pytest.raises(ValueError, match="rank 0 gets no result"):
        world.reshard(x, dc.Layout(0), dc.Layout(ranks=[1]))
    with pytest.raises(dc.MismatchError, match="the call"):
        world.all_reduce(x) if first else world.all_gather(x)
    with pytest.raises((ValueError, dc.PeerError), match="axis 3"):
        dc.Pipeline(world).repeat(1, 3 if first else 0).all_reduce()(x)
    with pytest.raises((ValueError, dc.PeerError), match="axis 3"):
        dc.Pipeline(world).all_reduce().repeat(1, 3 if first else 0)(x)
    assert_still_works(world)


def test_backward_passes_that_differ(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    x = torch.ones(2, requires_grad=True)
    results = [world.all_reduce(x) for _ in range(3)]
    with pytest.raises(dc.MismatchError, match="the backward pass"):
        results[min(world.rank, 1)].sum().backward()
    with pytest.raises(dc.MismatchError, match="backward"):
        world.barrier() if world.rank else results[2].sum().backward()
    assert x.grad is None
    assert_still_works(world)


def test_a_model_that_holds_a_group_can_be_copied(world):
    layer = torch.nn.Linear(1, 1)
    layer.group, layer.exchange = world, dc.Pipeline(world).all_reduce()
    other = copy.deepcopy(layer)
    assert other.group is world and other.weight is not layer.weight
    assert other.exchange(1) == world.size
