"""Gives the results of a call that has been made one autograd node. PyTorch is imported only once that is needed."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from distcomm.plan.adjoints import Adjoint
from distcomm.tensors.libraries import load_torch
from distcomm.tensors.trees import Tree
from distcomm.tensors.view import View

Backward = Callable[[Sequence[Any]], Sequence[Any]]  # from the results' gradients to those of the inputs


def requires_grad(tensor: Any) -> bool:
    return getattr(tensor, "requires_grad", False) is True


def attach(inputs: Sequence[Any], results: Sequence[Any], backward: Backward) -> None:
    """The results then require grad even if no input does, since another rank's may."""
    _node().apply(backward, results, load_torch().empty(0, requires_grad=True), *inputs)


@cache
def _node() -> Any:
    class Distcomm(load_torch().autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, backward: Backward, results: Sequence[Any], *inputs: Any) -> tuple[Any, ...]:
            context.run = backward
            return tuple(results)  # Autograd gives these very tensors their history.

        @staticmethod
        def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
            return None, None, None, *context.run(gradients)

    return Distcomm


def as_input(gradient: Any, dtype: Any) -> Any:
    """A gradient travels dense, and in its input's dtype, which undoes a cast."""
    if gradient._is_zerotensor():  # It has no memory.
        return load_torch().zeros(gradient.shape, dtype=dtype, device=gradient.device)
    return gradient.to_dense() if gradient.dtype is dtype else gradient.to_dense().to(dtype)


def shaped(gradient: Any, view: View) -> Any:
    return gradient if gradient.shape == view.shape else gradient.reshape(view.shape)


def run_adjoint(adjoint: Adjoint, run: Callable[[Any, Tree, Tree], Tree]) -> Tree:
    result = run((adjoint.stage,), adjoint.x, adjoint.out)
    return result if adjoint.gradients is None else adjoint.gradients
