"""Makes one of a group's calls on PyTorch's behalf."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from distcomm.tensors.trees import leaves
from distcomm.torch._work import Work

Options = Any  # AllreduceOptions, BroadcastOptions and so on; `None` where PyTorch's defaults are meant

_NOT_PROFILED = nullcontext()


def call(
    collective: Any,
    x: Any,
    *,
    out: Any,
    opts: Options,
    results: list[Tensor] | None = None,
    finish: Callable[[Any], None] | None = None,
    **arguments: Any,
) -> Work:
    """`collective` is a method of the group.

    `results` are the tensors that PyTorch gets, if not those of `out`. `finish` is given the call's own result.
    """
    in_place, inputs = out is x, leaves(x)
    results = results or leaves(out)
    if _have_no_data(inputs + results):
        return Work(None, results)  # PyTorch's own backends then do nothing too.
    with in_profile(collective.__name__, inputs):
        x = plain(x)
        out = x if in_place else plain(out)
        is_async = opts is None or opts.asyncOp
        if is_async and collective.__self__.size > 1:  # One rank has nobody to wait for.
            return Work(collective(x, out=out, async_op=True, **arguments), results, finish)
        result = collective(x, out=out, **arguments)
        if finish:
            finish(result)
        work = Work(None, results)
        if is_async:
            work.follow_current_stream()
        return work


def _have_no_data(tensors: list[Tensor]) -> bool:
    for tensor in tensors:
        if not (tensor.is_meta or isinstance(tensor, FakeTensor)):
            return False
    return bool(tensors)


def in_profile(name: str, tensors: list[Tensor]) -> AbstractContextManager[Any]:
    """Shows a call in PyTorch's profiler, named as other backends' are."""
    if not torch._C._autograd._profiler_enabled():
        return _NOT_PROFILED
    shown: AbstractContextManager[Any] = torch._C._profiler._RecordFunctionFast(f"distcomm:{name}", tensors)
    return shown


def plain(tree: Any) -> Any:
    """The same memory, hidden from autograd.

    PyTorch's own backends accept tensors that require grad and leave version counters alone. Scripts rely on
    both, hence `data`, not `detach`. A functional collective's lazy result has no memory until it is waited for.
    """
    if isinstance(tree, Tensor):
        return (tree.wait() if isinstance(tree, AsyncCollectiveTensor) else tree).data
    if isinstance(tree, dict):
        return {key: plain(child) for key, child in tree.items()}
    return tree and list(map(plain, tree))
