"""The recipes of the collectives. Each checks its arguments, and gives this rank's step. Its adjoint follows it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from distcomm.plan import arguments as check
from distcomm.plan.adjoints import Adjoint, Exchange, adjoint_of, cut, length, with_length
from distcomm.plan.folds import fold
from distcomm.plan.resharding import Stated, describe, reverse
from distcomm.plan.steps import Collective, Cut, Join, Unit
from distcomm.schedules.steps import Pattern, arrival_lanes


class Caller(NamedTuple):
    name: str  # of the call
    rank: int
    size: int

    @property
    def everyone(self) -> range:
        return range(self.size)

    def agrees_on(self, **arguments: object) -> str:
        """plan/reports.py takes this apart again if the ranks' texts differ."""
        return " ".join([self.name, *[f"{name}={value!r}" for name, value in arguments.items()]])


class Traffic(NamedTuple):
    """A collective's step, and the pattern of its lanes, from which schedules/ chooses who sends what to whom."""

    step: Collective
    pattern: Pattern
    root: int = 0


def all_reduce(caller: Caller, op: Any, dtype: Any) -> Traffic:
    op, dtype = check.one_op(op), check.float_dtype(dtype)
    agreed = caller.agrees_on(op=op, dtype=dtype)
    return Traffic(Collective(agreed, Unit.TENSOR, [0], [0], fold(op, caller.size), dtype=dtype), "all_reduce")


@adjoint_of(all_reduce)
def _(call: Exchange, grads: list[Any], op: str, dtype: Any) -> Adjoint:
    return Adjoint(("all_reduce", op, None), grads)


def reduce(caller: Caller, op: Any, root: Any, dtype: Any) -> Traffic:
    op, root, dtype = check.one_op(op), check.rank_in("root", root, caller.size), check.float_dtype(dtype)
    agreed, kept = caller.agrees_on(op=op, root=root, dtype=dtype), [0] if caller.rank == root else []
    return Traffic(Collective(agreed, Unit.TENSOR, [0], kept, fold(op, caller.size), dtype=dtype), "reduce", root)


def reduce_scatter(caller: Caller, op: Any, axis: Any, sizes: Any, dtype: Any) -> Traffic:
    op, slices, dtype = check.one_op(op), _cut(caller, axis, sizes), check.float_dtype(dtype)
    agreed = caller.agrees_on(op=op, dtype=dtype)
    step = Collective(agreed, Unit.TENSOR, caller.everyone, [caller.rank], fold(op, caller.size), slices, dtype=dtype)
    return Traffic(step, "reduce_scatter")


@adjoint_of(reduce_scatter)
def _(call: Exchange, grads: list[Any], op: str, axis: int | None, sizes: Any, dtype: Any) -> Adjoint:
    return Adjoint(("all_gather", axis, False, None), [grad / call.size for grad in grads] if op == "mean" else grads)


def all_gather(caller: Caller, axis: Any, stack: Any, dtype: Any) -> Traffic:
    join, dtype = _join(axis, stack), check.float_dtype(dtype)
    agreed = caller.agrees_on(dtype=dtype, stack=join.stack)
    return Traffic(
        Collective(agreed, Unit.TENSOR, [caller.rank], caller.everyone, join=join, dtype=dtype), "all_gather"
    )


@adjoint_of(all_gather)
def _(call: Exchange, grads: list[Any], axis: int | None, stack: bool, dtype: Any) -> Adjoint:
    parts = [
        cut(grad, [0 if each is None else 1 if stack else length(each.shape, axis) for each in passed], axis)
        for grad, passed in zip(grads, call.passed, strict=True)
    ]
    return Adjoint(("reduce_scatter_list", "sum", None), list(zip(*parts, strict=True)))


def gather(caller: Caller, root: Any, axis: Any, stack: Any, dtype: Any) -> Traffic:
    root, join, dtype = check.rank_in("root", root, caller.size), _join(axis, stack), check.float_dtype(dtype)
    agreed = caller.agrees_on(root=root, dtype=dtype, stack=join.stack)
    kept = caller.everyone if caller.rank == root else ()
    return Traffic(Collective(agreed, Unit.TENSOR, [caller.rank], kept, join=join, dtype=dtype), "gather", root)


def broadcast(caller: Caller, root: Any) -> Traffic:
    root = check.rank_in("root", root, caller.size)
    sent = [0] if caller.rank == root else []
    return Traffic(Collective(caller.agrees_on(root=root), Unit.TENSOR, sent, [0], source=root), "broadcast", root)


@adjoint_of(broadcast)
def _(call: Exchange, grads: list[Any], root: int) -> Adjoint:
    return Adjoint(("reduce", "sum", root, None), grads)


def scatter(caller: Caller, root: Any, axis: Any, sizes: Any) -> Traffic:
    root, slices = check.rank_in("root", root, caller.size), _cut(caller, axis, sizes)
    sent = caller.everyone if caller.rank == root else ()
    step = Collective(caller.agrees_on(root=root), Unit.TENSOR, sent, [caller.rank], cut=slices, source=root)
    return Traffic(step, "scatter", root)


@adjoint_of(scatter)
def _(call: Exchange, grads: list[Any], root: int, axis: int | None, sizes: Any) -> Adjoint:
    return Adjoint(("gather", root, axis, False, None), grads)


def all_to_all(caller: Caller, split_axis: Any, concat_axis: Any, sizes: Any) -> Traffic:
    slices = _cut(caller, split_axis, sizes, "split_axis")
    join = Join(check.optional_integer("concat_axis", concat_axis), name="concat_axis")
    kept = arrival_lanes(caller.rank, caller.size)
    return Traffic(Collective(caller.name, Unit.TENSOR, caller.everyone, kept, cut=slices, join=join), "all_to_all")


@adjoint_of(all_to_all)
def _(call: Exchange, grads: list[Any], split_axis: int | None, concat_axis: int | None, sizes: Any) -> Adjoint:
    gradients, sent, received = call.new_gradients(), [], []
    for grad, gradient, passed in zip(grads, gradients, call.passed, strict=True):
        senders = [each for each in passed if each]
        shapes = [with_length(each.shape, split_axis, each.parts[call.rank]) for each in senders]
        parts = cut(grad, [length(shape, concat_axis) for shape in shapes], concat_axis)
        sent.append([part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)])
        received.append(cut(gradient, senders[call.rank].parts, split_axis))
    x, out = (list(zip(*by_tensor, strict=True)) for by_tensor in (sent, received))
    return Adjoint(("all_to_all_list",), x, out, gradients)


def all_gather_list(caller: Caller) -> Traffic:
    return Traffic(Collective(caller.name, Unit.TREE, [caller.rank], caller.everyone), "all_gather")


def all_to_all_list(caller: Caller) -> Traffic:
    kept = arrival_lanes(caller.rank, caller.size)
    return Traffic(Collective(caller.name, Unit.TREE, caller.everyone, kept, listed=True), "all_to_all")


def reduce_scatter_list(caller: Caller, op: Any, dtype: Any) -> Traffic:
    step = reduce_scatter(caller, op, None, None, dtype).step
    return Traffic(step._replace(cut=None, listed=True), "reduce_scatter")


def reshard(caller: Caller, source: Stated, target: Stated, dtype: Any) -> Traffic:
    dtype = check.float_dtype(dtype)
    step = Collective(caller.agrees_on(dtype=dtype), Unit.BOX, [], [], dtype=dtype, layouts=describe(source, target))
    return Traffic(step, "all_to_all")


@adjoint_of(reshard)
def _(call: Exchange, grads: list[Any], source: Stated, target: Stated, dtype: Any) -> Adjoint:
    return Adjoint(("reshard", *reverse(call, source, target), None), grads, call.new_gradients())


def barrier(caller: Caller) -> Traffic:
    return Traffic(Collective(caller.name, Unit.TENSOR, [], []), "all_gather")


def start_gradient_sync(caller: Caller, op: Any, shard: Any, dtype: Any, bucket_size: Any) -> Traffic:
    """It moves nothing, but the ranks' arguments and trees must agree."""
    agreed = caller.agrees_on(
        op=check.one_op(op),
        shard=check.flag("shard", shard),
        dtype=check.float_dtype(dtype),
        bucket_size=check.positive("bucket_size", bucket_size),
    )
    return Traffic(Collective(agreed, Unit.TENSOR, [], [], fold(op, caller.size)), "all_gather")


def _cut(caller: Caller, axis: Any, sizes: Any, name: str = "axis") -> Cut:
    return Cut(check.optional_integer(name, axis), caller.size, check.rank_sizes(sizes, caller.size), name=name)


def _join(axis: Any, stack: Any) -> Join:
    join = Join(check.optional_integer("axis", axis), check.flag("stack", stack))
    if join.stack and axis is None:
        raise ValueError("axis is None, but stack=True needs the position of the new axis")
    return join


COLLECTIVES: dict[str, Callable[..., Traffic]] = {
    "all_reduce": all_reduce,
    "reduce": reduce,
    "reduce_scatter": reduce_scatter,
    "all_gather": all_gather,
    "gather": gather,
    "broadcast": broadcast,
    "scatter": scatter,
    "all_to_all": all_to_all,
    "all_gather_list": all_gather_list,
    "all_to_all_list": all_to_all_list,
    "reduce_scatter_list": reduce_scatter_list,
    "reshard": reshard,
    "barrier": barrier,
    "all_gather_object": all_gather,
    "broadcast_object": broadcast,
    "gradients": all_gather_list,
    "backward": all_gather_list,
    "Group.split": all_gather_list,
    "GradientSync": start_gradient_sync,
}

SEND = Collective("", Unit.MESSAGE, sent=[0], kept=[])
RECEIVE = Collective("", Unit.MESSAGE, sent=[], kept=[0])
