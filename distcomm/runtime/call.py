"""A call that has been read and has its recipe. Nothing that the caller changes afterwards can affect it."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import distcomm._native as _native
from distcomm.errors import RequiresGrad
from distcomm.gpu.handoff import Handoff
from distcomm.plan.arguments import frozen
from distcomm.plan.collectives import Traffic
from distcomm.plan.recipes import Stages, write_recipe
from distcomm.runtime.binding import Workspace
from distcomm.schedules.steps import Pattern
from distcomm.tensors.trees import Tree, check_read


class Gradients(Enum):
    """What a collective does when a tensor requires grad on some rank."""

    REFUSED = auto()
    RESTARTS = auto()  # It raises Differentiated, and its caller begins again as the next kind.
    RECORDED = auto()


class Differentiated(Exception):
    """Another rank records gradients. It is still in the call, and waits for this one to come back."""


class Call(NamedTuple):
    stages: Stages
    tensors: _native.Tensors
    out: Tree
    recipe: _native.Recipe | Exception  # A call that is bad still takes its turn, so that the other ranks hear of it.
    workspace: Workspace | None = None
    handoff: Handoff | None = None
    gradients: Gradients = Gradients.REFUSED

    @property
    def requires_grad(self) -> bool:
        return isinstance(self.tensors.failure, RequiresGrad)

    @property
    def traffic(self) -> Traffic:
        """That of a collective which has its recipe."""
        assert not isinstance(self.recipe, Exception) and self.recipe.written.traffic
        return self.recipe.written.traffic


def without_frames(error: Exception) -> Exception:
    """A MemoryError's traceback holds on to half-made objects, and telling the other ranks needs a little memory."""
    if isinstance(error, MemoryError):
        error.__traceback__ = error.__context__ = None
    return error


class RecipeBook:
    """Finds a call's recipe in a planner's cache, or writes it."""

    def __init__(
        self,
        rank: int,
        size: int,
        handoff: Callable[..., Handoff],
        schedules: Callable[[Pattern, int], _native.Schedules] | None = None,
    ) -> None:
        """`handoff` makes one from the readings of an async call."""
        self._rank, self._size, self.handoff, self._schedules = rank, size, handoff, schedules
        self.planner = _native.Planner(rank, size)

    def read(self, stages: Stages, x: Tree, out: Tree, workspace: Workspace | None = None, later: bool = False) -> Call:
        return self.call(stages, _native.Tensors(stages, x, out), out, workspace, later)

    def call(
        self, stages: Stages, tensors: _native.Tensors, out: Tree, workspace: Workspace | None, later: bool = False
    ) -> Call:
        """`later` says that another thread will run it."""
        try:
            check_read(tensors)
            recipe = self.planner.recipe(tensors) or self._write(stages, tensors)
            return Call(stages, tensors, out, recipe, workspace, self.handoff(tensors) if later else None)
        except Exception as error:
            if isinstance(tensors.failure, RequiresGrad):
                # This happens in every training step, and the frames would hold its tensors until the next collection.
                error.__traceback__ = error.__context__ = tensors.failure.__traceback__ = None
            return Call(stages, tensors, out, without_frames(error))

    def _write(self, stages: Stages, tensors: _native.Tensors) -> _native.Recipe:
        # The recipe and its key come from the same frozen values, so an argument that changes cannot spoil the cache.
        stages = frozen(stages)
        tensors.read_arguments(stages)
        written = write_recipe(stages, self._rank, self._size)
        traffic = written.traffic
        schedules = self._schedules(traffic.pattern, traffic.root) if traffic and self._schedules else None
        recipe = _native.Recipe(written, schedules)
        self.planner.learn(tensors, recipe)
        return recipe
