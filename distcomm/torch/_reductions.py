"""PyTorch's reductions. Those that a group lacks are made of a call that it has, and some local arithmetic.

Such a call's tensors go in a dict, under the op's name. Ranks whose ops differ then get a MismatchError.
"""

import functools
from typing import Any

import torch
from torch import Tensor

import distcomm as dc
from distcomm.tensors.trees import leaves, map_leaves
from distcomm.torch._calls import Options, call, plain
from distcomm.torch._work import Work

_OP_NAMES = {"AVG": "mean", "PRODUCT": "prod", "PREMUL_SUM": "sum"}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


def op_of(opts: Options) -> str:
    return "SUM" if opts is None else _name_of(opts.reduceOp.op)


@functools.cache
def _name_of(op: Any) -> str:
    """PyTorch takes over a microsecond to find it."""
    return str(op.name)


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def reduce(
    group: dc.Group, name: str, op: str, x: list[Any], out: list[Tensor] | None, opts: Options, **arguments: Any
) -> Work:
    """`name` is that of the group's call. `out` is None on a rank that gets no result."""
    collective = getattr(group, name)
    if op == "PREMUL_SUM":
        _, factor = opts.reduceOp.__getstate__()  # 2.11 has no `factor` attribute.
        scalar = factor.reshape(()) if isinstance(factor, Tensor) else factor
        x = map_leaves(lambda tensor: torch.mul(tensor, scalar, out=torch.empty_like(tensor)), plain(x))
    if op != "AVG" or not all(map(_is_integer, leaves(x))):
        return call(collective, x, op=_OP_NAMES.get(op, op.lower()), out=out, opts=opts, results=out or x, **arguments)

    def divide(sums: Any) -> None:
        for total in leaves(sums):
            total.div_(group.size, rounding_mode="trunc")  # This is how NCCL rounds.

    named = [{op: piece} for piece in x] if name == "reduce_scatter_list" else {op: x}
    return call(collective, named, out=out and {op: out}, opts=opts, results=out or x, finish=divide, **arguments)


def bitwise(group: dc.Group, pieces: list[Any], out: list[Tensor] | None, opts: Options) -> Work:
    """Sends `pieces[d]`, a list of tensors or None, to rank `d`, which combines what it gets into `out`."""
    op, targets = op_of(opts), plain(out or [])
    for tensor in leaves(pieces):
        if tensor.is_floating_point() or tensor.is_complex():
            refusal = TypeError(f"ReduceOp.{op} needs integers or bools, not {tensor.dtype}")
            group._calls.refuse("all_to_all_list", refusal, async_op=False)
    arrivals = [{op: [tensor.new_empty(tensor.numel()) for tensor in targets] or None} for _ in pieces]

    def combine(received: list[dict[str, Any]]) -> None:
        for at, target in enumerate(targets):
            target.copy_(functools.reduce(BITWISE[op], (each[op][at] for each in received)).view(target.shape))

    flat = [{op: map_leaves(lambda tensor: tensor.reshape(-1), piece)} for piece in pieces]
    return call(group.all_to_all_list, flat, out=arrivals, opts=opts, results=out, finish=combine)


def sum_sparse(group: dc.Group, tensors: list[Tensor], opts: Options) -> Work:
    """Every rank gathers all entries, and adds up those with the same index."""
    op = op_of(opts)
    if op not in ("SUM", "AVG") or not all(tensor.is_sparse for tensor in tensors):
        refusal = ValueError(f"sparse tensors can be reduced only with SUM or AVG, and with no dense ones, not {op}")
        group._calls.refuse("all_gather", refusal, async_op=False)
    coalesced = [tensor.detach().coalesce() for tensor in tensors]
    entries = [{f"{op} of sparse {tuple(each.shape)}": [each.indices().T, each.values()]} for each in coalesced]

    @torch.no_grad()
    def add_up(gathered: list[Any]) -> None:
        for tensor, named in zip(tensors, gathered, strict=True):
            indices, values = leaves(named)
            total = torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False).coalesce()
            tensor.copy_(total / group.size if op == "AVG" else total)

    return call(group.all_gather, entries, out=None, opts=opts, results=tensors, finish=add_up)
