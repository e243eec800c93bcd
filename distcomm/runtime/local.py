"""Runs stages that involve no other rank. They take the route of a collective, less the agreement."""

from functools import partial
from typing import Any

import distcomm._native as _native
from distcomm.errors import located
from distcomm.gpu.handoff import Handoff
from distcomm.gpu.streams import FOR_KERNELS
from distcomm.plan.recipes import Stages, call_name
from distcomm.runtime.binding import Binding, Workspace
from distcomm.runtime.call import Call, RecipeBook
from distcomm.runtime.kernel_gradients import differentiate_kernel
from distcomm.runtime.work import Work
from distcomm.tensors.trees import Tree

recipes = RecipeBook(rank=0, size=1, handoff=partial(Handoff, side=FOR_KERNELS))
attempt = _native.FirstAttempt(recipes.planner, None)
_try, _Tensors = attempt.call, _native.Tensors


def run_local(stages: Stages, x: Tree, out: Tree, workspace: Workspace | None = None) -> Any:
    found = _try(stages, x, out)
    if type(found) is not _Tensors:
        return found
    call = recipes.call(stages, found, out, workspace)
    if out is not None or not call.requires_grad:
        return perform(call)
    for stage in stages:
        x = differentiate_kernel(stage, x, run_local)
    return x


def start_local(stages: Stages, x: Tree, out: Tree) -> Work:
    """An async call that needs no thread: the host's part is done at once, and the GPU's is on a side stream."""
    call = recipes.read(stages, x, out, later=True)
    return Work([call.handoff] if call.handoff else [], out is None)._run_at_once(partial(perform, call))


def perform(call: Call) -> Tree:
    binding = bind(call)
    run(call, binding)
    return binding.finish(call.out)


def bind(call: Call) -> Binding:
    try:
        if isinstance(call.recipe, Exception):
            raise call.recipe
        plan = recipes.planner.expected(call.tensors, call.recipe)
        assert plan
        return Binding(plan, call.tensors, call.workspace, call.handoff, call.recipe.written.leafwise)
    except (ValueError, TypeError, MemoryError) as error:
        raise located(error, call_name(call.stages)) from None


def run(call: Call, binding: Binding) -> None:
    try:
        if binding.is_captured(call.handoff):
            binding.check_capturable()
        binding.run(None, call.handoff)
        if binding.compared_ties:
            binding.compare_ties(call.handoff)
    except ValueError as error:
        raise located(error, call_name(call.stages)) from None
