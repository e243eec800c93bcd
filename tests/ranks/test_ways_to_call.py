"""Collectives are plain methods, however they are called."""

import doctest
import inspect
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
from support.data import values
from support.kinds import assert_same
from support.ranks import assert_still_works, model_of

import distcomm as dc

pytestmark = pytest.mark.mpi


def test_every_spelling_of_a_call(world):
    xs = [values((6, 4), seed=rank) for rank in range(world.size)]
    x, expected = xs[world.rank], model_of(world).reduce_scatter(xs, "max", axis=1)
    for call in 2 * [
        lambda: world.reduce_scatter(x, "max", axis=1),
        lambda: world.reduce_scatter(axis=1, op="max", x=x),
        lambda: world.reduce_scatter(x, "max", axis=1, sizes=None, dtype=None, out=None, async_op=False),
        lambda: world.reduce_scatter(x, "max", **{"".join(["ax", "is"]): 1}),
        lambda: dc.Group.reduce_scatter(world, x, "max", axis=1),
    ]:
        assert_same(call(), expected)


def test_arguments_that_do_not_fit(world):
    x = np.ones(3)
    world.all_reduce(x)
    for words, call in (
        ("multiple values", lambda: world.all_reduce(x, x=x)),
        ("multiple values", lambda: world.all_reduce(x, "sum", op="sum")),
        ("missing", lambda: world.all_reduce(out=x)),
        ("positional", lambda: world.all_reduce(x, "sum", None)),
        ("axis", lambda: world.all_reduce(x, axis=0)),
    ):
        with pytest.raises(TypeError, match=words):
            call()
    assert_still_works(world)


def test_a_plain_call_matches_an_async_one(world):
    x, last = values((2 * world.size, 3 * world.size)), world.size - 1
    sizes = [3 * world.size] + [0] * last
    for name, given, options in (
        ("all_reduce", x, {"op": "max", "dtype": "float16"}),
        ("reduce_scatter", x, {"op": "min", "axis": 1, "sizes": sizes, "dtype": "float16"}),
        ("all_gather", x, {"axis": 2, "stack": True, "dtype": "float16"}),
        ("all_to_all", x, {"split_axis": 1, "concat_axis": 0, "sizes": sizes}),
        ("broadcast", x, {"root": last}),
        ("scatter", x, {"root": last, "axis": 1, "sizes": sizes}),
        ("all_gather_list", x, {}),
        ("all_to_all_list", [x] * world.size, {}),
        ("reduce_scatter_list", [x] * world.size, {"op": "min", "dtype": "float16"}),
    ):
        method = getattr(world, name)
        expected = method(given, **options, async_op=True).wait()
        assert_same(
            method(given, **options, async_op=True).wait() if world.rank else method(given, **options), expected
        )


def test_a_call_keeps_none_of_its_arguments(world):
    x, out, op = [np.ones(3)], [np.ones(3)], "".join(["m", "ax"])
    world.all_reduce(x, op, out=out)
    before = list(map(sys.getrefcount, (x, out, op, world)))
    for _ in range(10):
        world.all_reduce(x, op, out=out)
    assert list(map(sys.getrefcount, (x, out, op, world))) == before


def test_collectives_look_like_methods(world):
    assert inspect.ismethod(world.all_gather) and world.all_gather.__name__ == "all_gather"
    assert "joined over the ranks" in inspect.getdoc(world.all_gather)
    assert list(inspect.signature(world.all_gather).parameters)[:2] == ["x", "axis"]
    with mock.patch.object(dc.Group, "all_gather", return_value=7):
        assert world.all_gather(None) == 7


def test_the_examples_in_help(world):
    if world.size != 2:
        pytest.skip("they are written for two ranks")
    public = [getattr(dc, name) for name in dc.__all__]
    examples = [test for each in public for test in doctest.DocTestFinder().find(each) if test.examples]
    assert len(examples) > 60
    for test in examples:
        test.globs.update(np=np, dc=dc, world=world)
        doctest.DebugRunner().run(test)


def test_calls_in_a_function_that_torch_compiles(world):
    """Only the function's own operations are compiled, and nothing of distcomm's."""
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    pipeline, graphs = dc.Pipeline(world).all_reduce("max"), []

    def step(x):
        gathered = world.all_gather({"x": x * 2})["x"]
        return pipeline(dc.tile(world.all_reduce(gathered), 2)) + 1

    def backend(graph, inputs):
        graphs.extend(node.name for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    compiled = torch.compile(step, backend=backend)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for value in (1.0, 3.0):
            assert compiled(torch.full((2,), value)).tolist() == [2 * value * world.size + 1] * (4 * world.size)
    assert graphs == ["mul", "add"]
    waiting = torch.compile(lambda x: world.all_reduce(x * 2, async_op=True).wait() + 1, backend="eager")
    assert waiting(torch.ones(1)).item() == 2 * world.size + 1
