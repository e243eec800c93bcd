"""A collective's arguments, checked against this rank's own tree before any rank hears of them."""

from collections.abc import Callable, Sequence
from typing import Any

from distcomm.plan import arguments as check
from distcomm.plan.cuts import along, cut, stacked
from distcomm.tensors.trees import Tree, leaves, outline

# The order in which a stage lists them after the collective's name.
PARAMETERS = {
    "all_reduce": ("op", "dtype"),
    "reduce": ("op", "root", "dtype"),
    "reduce_scatter": ("op", "axis", "sizes", "dtype"),
    "all_gather": ("axis", "stack", "dtype"),
    "gather": ("root", "axis", "stack", "dtype"),
    "broadcast": ("root",),
    "scatter": ("root", "axis", "sizes"),
    "all_to_all": ("split_axis", "concat_axis", "sizes"),
    "reduce_scatter_list": ("op", "dtype"),
    "all_gather_object": ("axis", "stack"),
    "broadcast_object": ("root",),
    "GradientSync": ("op", "shard", "dtype", "bucket_size"),
}

# Each gives a value that JSON carries unchanged.
_CHECKS: dict[str, Callable[[str, Any, int], Any]] = {
    "op": lambda name, value, size: check.one_op(value),
    "dtype": lambda name, value, size: None if value is None else str(check.float_dtype(value)),
    "root": check.rank_in,
    "bucket_size": lambda name, value, size: check.positive(name, value),
    **dict.fromkeys(("stack", "shard"), lambda name, value, size: check.flag(name, value)),
    "sizes": lambda name, value, size: None if value is None else list(check.integers(name, value)),
    **dict.fromkeys(
        ("axis", "split_axis", "concat_axis"), lambda name, value, size: check.optional_integer(name, value)
    ),
}


def check_call(name: str, values: Sequence[Any], tree: Tree, size: int) -> dict[str, Any]:
    given = zip(PARAMETERS.get(name, ()), values, strict=True)
    arguments = {parameter: _CHECKS[parameter](parameter, value, size) for parameter, value in given}
    if name in ("all_to_all_list", "reduce_scatter_list"):
        if not isinstance(tree, list | tuple):
            raise TypeError(f"pieces must be a list with a tree for each rank, not {outline(tree)}")
        if len(tree) != size:
            raise ValueError(f"pieces is {outline(tree)}, but needs a tree for each of the {size} ranks")
    if arguments.get("stack") and arguments["axis"] is None:
        raise ValueError("axis is None, but stack=True needs the position of the new axis")
    for view in leaves(tree):
        if "op" in arguments:
            check.check_reducible(view, arguments["op"])
        if "split_axis" in arguments:
            piece = cut(view, arguments["split_axis"], size, arguments["sizes"], "split_axis").piece(0)
            along(piece, arguments["concat_axis"], "concat_axis")
        elif arguments.get("sizes") is not None:
            cut(view, arguments["axis"], size, arguments["sizes"])
        elif arguments.get("stack"):
            stacked(view, size, arguments["axis"])
        elif "axis" in arguments:
            along(view, arguments["axis"])
    return arguments
