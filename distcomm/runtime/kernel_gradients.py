"""Runs a local stage on tensors that require grad. Its adjoint is local too, and so is differentiated in turn."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import distcomm._native as _native
from distcomm.plan.adjoints import ADJOINTS, Kernel
from distcomm.plan.arguments import frozen
from distcomm.plan.recipes import Stages
from distcomm.runtime.autograd import as_input, attach, requires_grad, run_adjoint, shaped
from distcomm.tensors.libraries import is_torch, load_torch
from distcomm.tensors.ragged import Ragged
from distcomm.tensors.trees import Tree, children, closed, kept_open, map_leaves, tensors_of


def differentiate_kernel(stage: tuple[Any, ...], x: Tree, run: Callable[[Stages, Tree, Tree], Tree]) -> Tree:
    torch, (name, *arguments) = load_torch(), frozen(stage)
    x = kept_open(x)  # What a container computes from its tensors must be seen by autograd.
    with torch.no_grad():
        result = run(((name, *arguments),), x, None)
        input_views, result_views = (iter(_native.Tensors(None, tree, None).views()) for tree in (x, result))
    arguments = map_leaves(lambda value: None if isinstance(value, Ragged) else value, arguments)  # It frees `like`.
    inputs, results, kernels = [], [], []
    for given, made in _dependent(x, result):
        kernel = Kernel(list(islice(input_views, len(given))), list(islice(result_views, len(made))))
        if made and any(map(requires_grad, given)):
            if not all(map(is_torch, given)):
                raise ValueError(f"{name}: some of the tensors require grad, so all must be PyTorch's")
            inputs += given
            results += made
            kernels.append(kernel)

    def backward(gradients: Sequence[Any]) -> list[Any]:
        remaining, found = iter(gradients), list[Any]()
        for kernel in kernels:
            dtype = getattr(torch, kernel.inputs[0].dtype.name)
            own = [as_input(gradient, dtype) for gradient in islice(remaining, len(kernel.results))]
            found += map(shaped, tensors_of(run_adjoint(ADJOINTS[name](kernel, own, *arguments), run)), kernel.inputs)
        return found

    if results:
        attach(inputs, results, backward)
    return closed(result)


def _dependent(x: Tree, result: Tree) -> Iterator[tuple[list[Any], list[Any]]]:
    """A kernel joins all inputs into one result, or else puts what it makes of each input in that one's place."""
    given, made = children(x), children(result)
    if given is None or made is None:
        yield tensors_of(x), tensors_of(result)
        return
    for key, child in given.items():
        yield from _dependent(child, made[key])
