"""Runs stages that involve no other rank."""

from distcomm import _native
from distcomm.engines.streams import Handoff
from distcomm.errors import located
from distcomm.plan.compose import Stages, compose
from distcomm.plan.handling import copied
from distcomm.plan_cache import PlanCache
from distcomm.program import Binding, Program, Workspace
from distcomm.tensors.libraries import mark_written
from distcomm.tensors.results import HOST_MEMORY
from distcomm.tensors.trees import Tree, read_views

_programs: PlanCache[Program] = PlanCache(None, _native.KernelCalls(copied, mark_written, HOST_MEMORY))


def call_name(stages: Stages) -> str:
    return str(stages[0][0]) if len(stages) == 1 else f"Pipeline({', '.join(stage[0] for stage in stages)})"


def finish_local(
    stages: Stages,
    x: Tree,
    out: Tree,
    tensors: _native.Tensors,
    workspace: Workspace | None,
    handoff: Handoff | None = None,
) -> Tree:
    program, binding = bind_local(stages, x, out, tensors, workspace, handoff)
    with program.placement.entered(handoff):
        program.run(binding)
    return program.finish(binding, workspace)


# (stages, x, out, workspace=None)
run_local = _native.make_local_entry(_programs.shortcuts, finish_local)


def bind_local(
    stages: Stages,
    x: Tree,
    out: Tree,
    tensors: _native.Tensors,
    workspace: Workspace | None,
    handoff: Handoff | None = None,
) -> tuple[Program, Binding]:
    try:
        program = _programs.get(tensors, b"")
        if program is None:
            program = Program(compose(stages, *read_views(tensors, x, out)))
            _programs.put(tensors, b"", program, program.weight, program.shortcut())
        with program.placement.entered(handoff):
            return program, program.bind(tensors, out, workspace)
    except (ValueError, TypeError, MemoryError) as error:
        raise located(error, call_name(stages)) from None
