"""Bad arguments and disagreements: the right error on every rank, `out` untouched, and the group still working."""

import gc
import re
import time
import weakref

import numpy as np
import pytest
from support.data import BFLOAT16, FLOAT8, batch, values
from support.kinds import Kind, assert_same, assert_untouched
from support.ranks import assert_still_works, model_of

import distcomm as dc

pytestmark = pytest.mark.mpi

X = values((6, 4))
V, T = ValueError, TypeError
LOOP = []
LOOP.append(LOOP)
RAGGED = Kind().make(batch([1, 2]))
SHARED = np.empty_like(X)

# name: (the error, a word of its message, the call, what the last rank passes in place of the defaults)
BAD_ARGUMENTS = {
    "op": (V, "summ", "all_reduce", {"op": "summ"}),
    "op that cannot be hashed": ((V, T), "op", "all_reduce", {"op": ["sum"]}),
    "keyword": (T, "axes", "reduce_scatter", {"axes": 0}),
    "keyword of barrier": (T, "x", "barrier", {"x": 1}),
    "axis": (V, "axis", "reduce_scatter", {"axis": 2}),
    "axis type": (T, "axis", "all_gather", {"axis": 0.0}),
    "stack axis": (V, "axis", "all_gather", {"axis": 3, "stack": True}),
    "concat_axis": (V, "axis", "all_to_all", {"concat_axis": -3}),
    "0-d": (V, "axis", "reduce_scatter", {"x": np.float32(1)}),
    "root": (V, "99", "broadcast", {"root": 99}),
    "negative root": (V, "-1", "gather", {"root": -1}),
    "count of sizes": (V, "sizes", "reduce_scatter", {"sizes": [1] * 6}),
    "not a tensor": (T, "fc.name", "all_reduce", {"x": {"fc.name": "text"}}),
    "object dtype": (T, "object", "all_gather", {"x": np.array([None])}),
    "mean of integers": (T, "int32", "all_reduce", {"x": X.view("int32"), "op": "mean"}),
    "mean of bool": (T, "bool", "reduce", {"x": X > 0, "op": "mean"}),
    "min of complex": (T, "complex64", "all_reduce", {"x": X.view("complex64"), "op": "min"}),
    "max of complex": (T, "complex64", "reduce_scatter", {"x": X.view("complex64"), "op": "max"}),
    "sum of float8": (T, "float8", "all_reduce", {"x": X.astype(FLOAT8[1])}),
    "sum of Ragged": (T, "Ragged", "all_reduce", {"x": RAGGED}),
    "Ragged axis": (V, "axis", "all_gather", {"x": RAGGED, "axis": 1}),
    "dtype": ((V, T), "int32", "all_reduce", {"dtype": "int32"}),
    "list that contains itself": (V, "64", "all_reduce", {"x": LOOP}),
    "dimensions": (V, "32", "all_reduce", {"x": np.ones((1,) * 33)}),
    "out shape": (V, "(4, 6)", "all_reduce", {"out": np.empty((4, 6), "float32")}),
    "out dtype": (T, "float64", "all_reduce", {"out": np.empty((6, 4))}),
    "out structure": ((V, T), "out", "all_reduce", {"out": [SHARED]}),
    "out that cannot be written": (V, "out", "all_reduce", {"out": np.frombuffer(X.tobytes(), X.dtype).reshape(6, 4)}),
    "out too short for the peers": (V, "out", "all_gather", {"out": SHARED[:5]}),
    "out too short for the root": (V, "out", "broadcast", {"x": None, "out": SHARED[:5]}),
    "pieces": (V, "pieces", "all_to_all_list", {"pieces": []}),
    "pieces to reduce": (V, "pieces", "reduce_scatter_list", {"pieces": [X] * 6}),
    "color": (T, "color", "split", {"color": 1.5}),
}


@pytest.mark.parametrize("case", BAD_ARGUMENTS)
def test_a_bad_argument_on_one_rank(world, host, case):
    error, word, name, changes = BAD_ARGUMENTS[case]
    method, culprit = getattr(world, name), world.size - 1
    good = {"barrier": {}, "split": {"color": None}}.get(
        name, {"pieces": [X] * world.size} if "list" in name else {"x": X}
    )
    out = host.poisoned(method(**good))
    if out is not None:
        good["out"] = out
    with pytest.raises(error if world.rank == culprit else dc.PeerError) as caught:
        method(**good | changes if world.rank == culprit else good)
    messages = world.all_gather_object(str(caught.value))
    assert name in messages[culprit] and word in messages[culprit]
    assert all(f"rank {culprit}" in message and word in message for message in messages)
    assert_untouched(out)
    assert_still_works(world)


def test_the_same_bad_argument_on_every_rank(world):
    for error, call in (
        (V, lambda: world.reduce_scatter(np.float32(1))),
        (V, lambda: world.reduce_scatter(X, sizes=[7] * world.size)),
        (V, lambda: world.all_to_all(X, sizes=[-1, 7, *[0] * world.size][: world.size])),
        (V, lambda: world.all_reduce([X, X], out=[SHARED, SHARED[::-1]])),
        (T, lambda: world.all_reduce()),
        (T, lambda: world.reduce_scatter(X, "sum", 0)),
    ):
        with pytest.raises(error):
            call()
    assert_still_works(world)


def test_an_object_that_cannot_be_pickled(world):
    for call in (world.all_gather_object, world.broadcast_object):
        with pytest.raises((V, T) if world.rank == 0 else dc.PeerError, match="pickl"):
            call(1 if world.rank else lambda: 1)
    assert_still_works(world)


def test_a_result_too_large_to_allocate(world):
    vast = np.broadcast_to(np.float32(1), (2**50,))
    for call in (world.gather, world.reduce):
        with pytest.raises((MemoryError, V) if world.rank == 0 else dc.PeerError):
            call(vast)
    assert_still_works(world)


# name: (words of the message, the call, its usual arguments, what the last rank changes)
MISMATCHES = {
    "length": (["(4,)", "(3,)"], "all_reduce", {"x": X[0]}, {"x": X[0, :3]}),
    "shape": (["(6, 4)", "(4, 6)"], "all_reduce", {}, {"x": X.T}),
    "empty shape": (["(0, 4)", "(0, 6)"], "all_reduce", {"x": X[:0]}, {"x": X.T[:0]}),
    "dtype": ([" float16", "bfloat16"], "all_reduce", {"x": X.astype("float16")}, {"x": X.astype(BFLOAT16)}),
    "op": (["sum", "max"], "all_reduce", {}, {"op": "max"}),
    "result dtype": (["dtype", "float16"], "all_reduce", {}, {"dtype": "float16"}),
    "axis": (["axis"], "reduce_scatter", {}, {"axis": 1}),
    "by numel": (["axis"], "all_gather", {}, {"axis": None}),
    "stack": (["stack"], "all_gather", {}, {"stack": True}),
    "stacked shape": (["(5, 4)"], "all_gather", {"stack": True}, {"x": X[:5]}),
    "gathered shape": (["(6, 4)", "(6, 3)"], "all_gather", {}, {"x": X[:, :3]}),
    "gathered dimensions": (["(4,)"], "gather", {}, {"x": X[0]}),
    "gathered dtype": (["int32"], "gather", {}, {"x": X.view("int32")}),
    "exchanged shape": (["(6, 3)"], "all_to_all", {}, {"x": X[:, :3]}),
    "split_axis": (["split_axis"], "all_to_all", {}, {"split_axis": 1}),
    "root": (["root"], "reduce", {}, {"root": 1}),
    "two roots": (["root"], "broadcast", {}, {"root": 1}),
    "broadcast shape": (["(5, 4)"], "broadcast", {}, {"x": X[:5]}),
    "key": (["fc.bias"], "all_reduce", {"x": {"w": X}}, {"x": {"w": X, "fc.bias": X}}),
    "renamed key": (["alpha"], "all_reduce", {"x": {"alpha": X}}, {"x": {"beta": X}}),
    "list length": ([], "reduce_scatter", {"x": [X]}, {"x": [X, X]}),
    "nesting": ([], "all_gather", {"x": [X, [X]]}, {"x": [[X], X]}),
    "None": ([], "all_reduce", {}, {"x": None}),
    "Ragged": ([], "all_gather", {"x": RAGGED.values}, {"x": RAGGED}),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_ranks_disagree(world, host, last, case):
    words, name, usual, changes = MISMATCHES[case]
    method, usual = getattr(world, name), {"x": X} | usual
    out = host.poisoned(method(**usual))
    for _ in range(2):
        with pytest.raises(dc.MismatchError) as caught:
            method(**usual | changes) if world.rank == last else method(**usual, out=out)
        for word in (name, f"rank {last}", *words):
            assert word in str(caught.value)
    assert_untouched(out)
    assert_still_works(world)


def test_ranks_disagree_on_sizes_or_pieces(world, last):
    odd = world.rank == last
    with pytest.raises(dc.MismatchError, match="sizes"):
        world.reduce_scatter(X, sizes=np.roll([6] + [0] * last, odd).tolist())
    with pytest.raises(dc.MismatchError, match=r"\(5, 4\)"):
        world.reduce_scatter_list([X[: 6 - odd]] + [X] * last)
    assert_still_works(world)


def test_ranks_disagree_on_the_call(world, last):
    calls = {
        "all_reduce": lambda: world.all_reduce(X),
        "reduce_scatter": lambda: world.reduce_scatter(X),
        "all_gather": lambda: world.all_gather(X),
        "all_gather_object": lambda: world.all_gather_object(X),
        "barrier": world.barrier,
        "split": lambda: world.split(0),
        "broadcast": lambda: world.broadcast(X),
    }
    for ours in calls:
        for theirs in [name for name in calls if name != ours]:
            with pytest.raises(dc.MismatchError, match=f"{ours}.*{theirs}|{theirs}.*{ours}"):
                calls[theirs if world.rank == last else ours]()
    assert_still_works(world)


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast"])
@pytest.mark.parametrize(("length", "step"), [(3, 1), (100_003, 1), (100_003, 2)])
def test_both_sides_of_a_mismatch_were_agreed_before(world, host, last, name, length, step):
    """Each rank has a cached plan for what it passes, so its first chunk sets out with the header."""
    method, calls = getattr(world, name), []
    for dtype in ("int16", "float64"):
        xs = [values((length,), dtype, rank)[::step] for rank in range(world.size)]
        expected = getattr(model_of(world), name)(xs)
        calls.append((xs[world.rank], expected))
        method(xs[world.rank], out=host.poisoned(expected))
    for odd in (0, last):
        x, expected = calls[world.rank == odd]
        out = host.poisoned(expected)
        with pytest.raises(dc.MismatchError):
            method(x, out=out)
        assert_untouched(out)
        for x, expected in calls:
            assert_same(method(x, out=host.poisoned(expected)), expected)


@pytest.mark.parametrize("late", [0, 0.02])
def test_a_mismatch_behind_a_message_that_nobody_has_received(world, host, last, late):
    """Between islands, a header that differs is found among the messages that wait."""
    xs = [values((5000,)), values((5001,))]
    outs = [host.poisoned(world.all_reduce(x)) for x in xs]
    sent = world.send(X, (world.rank + 1) % world.size, async_op=True)
    odd = world.rank == last
    time.sleep(late * odd)
    with pytest.raises(dc.MismatchError):
        world.all_reduce(xs[odd], out=outs[odd])
    assert_untouched(outs)
    time.sleep(late * odd)
    assert_same(world.all_reduce(xs[0], "max"), xs[0])
    assert_same(world.recv((world.rank - 1) % world.size), X)
    sent.wait()


def test_the_message_names_the_first_difference(world, kind, last):
    width = 32 if world.rank == last else 64
    x = {"a": values((300_000,)), "fc.weight": values((10, width)), "z": values((width,))}
    out = kind.poisoned(x)
    with pytest.raises(dc.MismatchError) as caught:
        world.all_reduce(kind.make(x), out=out)
    holds = rf"rank 0 has float32 \(10, 64\).*rank {last} has float32 \(10, 32\)"
    assert re.search(rf"all_reduce #\d+.*\[.fc\.weight.\].*{holds}", str(caught.value))
    assert_untouched(out)
    assert_still_works(world)


def test_a_bad_out_on_one_rank_leaves_every_out_untouched(world, kind):
    x = [values((300_000,)), values((3,))]
    like = [np.tile(t, world.size) for t in x]
    out = kind.poisoned(like if world.rank else [like[0], like[1][1:]])
    with pytest.raises(dc.PeerError if world.rank else V):
        world.all_gather(kind.make(x), out=out)
    assert_untouched(out)
    assert_still_works(world)


@pytest.mark.parametrize("step", ["call.check_read", "gpu_site.Handoff", "agreement.Binding"])
def test_running_out_of_memory_while_planning(world, last, step, monkeypatch):
    def exhausted(*arguments, **options):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError if world.rank == last else dc.PeerError):
        if world.rank == last:
            patch.setattr(f"distcomm.runtime.{step}", exhausted)
        world.all_gather_list(np.ones(world.rank), async_op=True).wait()
    assert_still_works(world)


def test_a_receiver_under_a_tracer_of_torch(world, last):
    """It has no tensor of its own, and the tracer would record only the allocation of the result."""
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    from torch.fx.experimental.proxy_tensor import make_fx

    def call():
        return world.broadcast(torch.ones(3) if world.rank == 0 else None)

    call()
    with pytest.raises(TypeError if world.rank == last else dc.PeerError, match="outside the traced function"):
        (make_fx(call) if world.rank == last else call)()
    assert_still_works(world)


@pytest.mark.parametrize("name", ["all_reduce", "sendrecv", "tile"])
def test_a_tree_that_cannot_be_read_keeps_nothing_alive(world, name):
    call = {
        "all_reduce": world.all_reduce,
        "sendrecv": lambda x: world.sendrecv(x, world.rank, world.rank),
        "tile": lambda x: dc.tile(x, 2),
    }[name]

    def step():
        x = np.ones(3)
        with pytest.raises(TypeError, match="a str is neither"):
            call([x, "text"])
        return weakref.ref(x)

    reference = step()
    gc.collect()
    assert reference() is None


def test_an_error_in_reading_an_argument_is_not_blamed_on_a_tensor(world):
    class Unreadable:
        def tolist(self):
            raise ValueError("no values")

    with pytest.raises(ValueError, match=r"on rank \d+: no values"):
        world.scatter(np.arange(3), sizes=Unreadable())
