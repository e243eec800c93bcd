"""Programs are written against these names and signatures: none may change."""

import ast
import inspect
import operator
import subprocess
import sys
from importlib import resources

import pytest

import distcomm as dc

KERNELS = {
    "concat_by_numel": "tensors",
    "split_by_numel": "x, shapes=None",
    "concat": "tensors, axis=0",
    "stack": "tensors, axis=0",
    "unstack": "x, axis=0",
    "split": "x, num_or_sections, axis=0",
    "tile": "x, repeats",
    "repeat": "x, count, axis",
    "tile_grad": "grad, shape, repeats",
    "sequence_concat": "batches",
    "sequence_split": "x, like",
}
COLLECTIVES = {
    "all_reduce": "x, op='sum', *, dtype=None",
    "reduce_scatter": "x, op='sum', *, axis=0, sizes=None, dtype=None",
    "all_gather": "x, *, axis=0, stack=False, dtype=None",
    "all_to_all": "x, *, split_axis=0, concat_axis=0, sizes=None",
    "broadcast": "x, root=0, *",
    "reduce": "x, op='sum', root=0, *, dtype=None",
    "gather": "x, root=0, *, axis=0, stack=False, dtype=None",
    "scatter": "x, root=0, *, axis=0, sizes=None",
    "all_gather_list": "x, *",
    "all_to_all_list": "pieces, *",
    "reduce_scatter_list": "pieces, op='sum', *, dtype=None",
}
SIGNATURES = {
    "init": "comm=None, *, config=None, **settings",
    **{name: f"{arguments}, *, out=None" for name, arguments in KERNELS.items()},
    **{f"Group.{name}": f"{arguments}, out=None, async_op=False" for name, arguments in COLLECTIVES.items()},
    **{f"Pipeline.{name}": arguments.partition(", ")[2] for name, arguments in (KERNELS | COLLECTIVES).items()},
    "Group.shard": "x, *, axis=0, sizes=None, dtype=None, copy=True, out=None, async_op=False",
    "Group.reshard": "x, source=None, target=None, *, dtype=None, out=None, async_op=False",
    "Pipeline.reshard": "source, target, *, dtype=None",
    "Layout": "*axes, ranks=None, shape=None, halo=0, periodic=False",
    "Group.all_gather_object": "obj, *, async_op=False",
    "Group.broadcast_object": "obj, root=0, *, async_op=False",
    "Group.send": "x, to, tag=0, *, async_op=False",
    "Group.recv": "source, tag=0, *, out=None, async_op=False",
    "Group.sendrecv": "x, to, source, tag=0, *, out=None, async_op=False",
    "Group.barrier": "*, async_op=False",
    "Group.split": "color, key=None",
    "Group.close": "",
    "Work.wait": "",
    "Work.done": "",
    "Ragged": "values, offsets",
    "Ragged.from_lengths": "values, lengths",
    "Pipeline": "group=None",
    "Pipeline.shard": "*, axis=0, sizes=None, dtype=None",
    "Pipeline.__call__": "x, *, out=None, async_op=False",
    "Pipeline.bind": "x, *, out=None",
    "BoundStep.__call__": "*, async_op=False",
    "GradientSync": "world, like, op='mean', shard=False, dtype=None, bucket_size=26214400",
    "GradientSync.push": "name, grad",
    "GradientSync.wait": "",
    "GradientSync.close": "",
}
ATTRIBUTES = {
    "Group": {"rank", "size", "ranks", "local_rank", "local_size"},
    "Ragged": {"values", "offsets", "lengths"},
}
ERRORS = {"DistcommError", "PeerError", "MismatchError", "CollectiveTimeout"}


def parameters(function):
    """The positional parameters in order, and the set of the others."""
    found = [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    keyword = inspect.Parameter.KEYWORD_ONLY
    return [p for p in found if p[1] != keyword], {p for p in found if p[1] == keyword}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    function = dc
    for part in name.split("."):
        function = getattr(function, part)
    assert parameters(function) == parameters(eval(f"lambda {SIGNATURES[name].removesuffix('*')}: None"))


def test_only_intended_names_are_public():
    assert set(dc.__all__) == {name.partition(".")[0] for name in SIGNATURES} | ERRORS
    for owner in ("Group", "Work", "Ragged", "Pipeline", "BoundStep", "GradientSync"):
        methods = {name.partition(".")[2] for name in SIGNATURES if name.startswith(f"{owner}.")}
        public = {name for name in dir(getattr(dc, owner)) if not name.startswith("_")}
        assert public - ATTRIBUTES.get(owner, set()) == methods - {"__call__"}


def test_errors_share_a_base():
    assert all(issubclass(getattr(dc, name), dc.DistcommError) for name in ERRORS)


def test_the_package_is_typed():
    assert resources.files("distcomm").joinpath("py.typed").is_file()


def test_bfloat16_can_be_named_before_ml_dtypes_is_imported(tmp_path):
    script = "import distcomm; print(distcomm.init().all_reduce([1.5, 2], dtype='bfloat16'))"
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert run.stdout == "[1.5, 2]\n", run.stderr


def test_importing_and_local_kernels_start_nothing(tmp_path):
    script = """
import sys, threading, numpy, distcomm
distcomm.Pipeline().tile(2)(distcomm.stack([numpy.ones(2)]))
libraries = open("/proc/self/maps").read()
print({"mpi4py.MPI", "cupy", "torch", "ml_dtypes"} & set(sys.modules), threading.active_count(), end=" ")
print("libmpi" in libraries, "libcuda" in libraries)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert run.stdout == "set() 1 False False\n", run.stderr


@pytest.mark.parametrize("name", SIGNATURES)
def test_help_explains_each_argument_and_has_an_example(name):
    function = operator.attrgetter(name)(dc)
    text = inspect.getdoc(function.__init__ if isinstance(function, type) else function)
    assert "\n>>> " in text
    for parameter in inspect.signature(function).parameters.keys() - {"self"}:
        assert f"\n    {parameter}: " in text


def test_the_stub_of_group_has_its_signatures():
    stub = ast.parse(resources.files("distcomm.group").joinpath("group.pyi").read_text())
    declared = [node for node in ast.walk(stub) if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")]
    assert {node.name for node in declared} == {"init"} | {name for name in dir(dc.Group) if not name.startswith("_")}
    for node in (node for node in declared if node.name not in ATTRIBUTES["Group"]):
        found = inspect.signature(dc.init if node.name == "init" else getattr(dc.Group, node.name)).parameters.values()
        for names, kind in ((node.args.args, "POSITIONAL_OR_KEYWORD"), (node.args.kwonlyargs, "KEYWORD_ONLY")):
            assert [each.arg for each in names] == [each.name for each in found if each.kind.name == kind], node.name
