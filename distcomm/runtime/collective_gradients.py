"""Runs a collective on tensors that require grad on some rank.

The call is made as usual, but starts with a description round, which brings in the ranks that did not know. Then each
rank reports its shapes and which tensors require grad, so that all make the same autograd node.
"""

import json
from ast import literal_eval
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import distcomm._native as _native
from distcomm.errors import located
from distcomm.plan.adjoints import ADJOINTS, Exchange, Passed, has_adjoint, part_lengths
from distcomm.plan.arguments import frozen, rank_sizes
from distcomm.plan.collectives import COLLECTIVES
from distcomm.plan.recipes import Stages, call_name
from distcomm.plan.reports import disagreement
from distcomm.plan.resharding import holds_once, keys_of
from distcomm.runtime.autograd import as_input, attach, requires_grad, run_adjoint, shaped
from distcomm.runtime.call import Gradients
from distcomm.runtime.local import run_local
from distcomm.tensors.libraries import load_torch
from distcomm.tensors.trees import Tree, closed, kept_open, tensors_of
from distcomm.tensors.view import Library, View, format_path

if TYPE_CHECKING:
    from distcomm.runtime.calls import Calls

Stage = tuple[Any, ...]
Keys = tuple[str, ...]


def differentiate(calls: "Calls", stages: Stages, x: Tree) -> Tree:
    """A pipeline's stages run one by one, since each adjoint needs its own stage's shapes."""
    for stage in stages:
        if stage[0] in COLLECTIVES:
            x = _collective(calls, stage, x) if has_adjoint(stage) else calls.collective((stage,), x, None, False)
            continue
        try:
            x = run_local((stage,), x, None)
        except Exception as error:
            calls.refuse(call_name(stages), error, False)
    if stages[-1][0] not in COLLECTIVES:  # The other ranks must hear if one of the last stages has failed.
        calls.collective((("barrier",),), None, None, False)
    return x


class _Entry(NamedTuple):
    """What a rank reports of one place in the tree."""

    requires_grad: bool = False
    dtype: str | None = None  # This and the next two are the input's, if the rank has passed one.
    shape: Sequence[int] | None = None
    parts: Sequence[int] = ()
    has_result: bool = False
    obstacle: str | None = None  # why this rank could not differentiate it


class _Report:
    """This rank's entries. Like a plan, it is made once for all calls with the same shapes."""

    text = b""
    inputs: dict[Keys, View]
    results: dict[Keys, View]

    def write(self, stage: Stage, size: int, given: _native.Tensors, made: _native.Tensors, marks: bytes) -> None:
        self.inputs, self.results = ({keys_of(view.path): view for view in side.views()} for side in (given, made))
        entries = {}
        for keys, view in self.inputs.items():
            parts = part_lengths(view, size, stage[1], rank_sizes(stage[3], size)) if stage[0] == "all_to_all" else ()
            entries[keys] = _Entry(bool(marks[view.slot]), view.dtype.name, view.shape, parts)
        for keys in self.inputs | self.results:
            view, obstacle = self.results.get(keys) or self.inputs[keys], None
            if not load_torch().is_grad_enabled():
                obstacle = "grad mode is off"
            elif view.library != Library.TORCH:
                obstacle = "it is no PyTorch tensor"
            elif view.dtype.kind == "opaque":
                obstacle = f"it is {view.dtype}, which cannot be added up"
            elif stage[0] == "reshard" and not holds_once(stage[1], stage[2], keys, size):
                obstacle = "its layouts have copies or halos"
            entries[keys] = entries.get(keys, _Entry())._replace(has_result=keys in self.results, obstacle=obstacle)
        self.text = json.dumps(list(entries.items()), separators=(",", ":")).encode()


@lru_cache(maxsize=64)
def _report_for(*signatures: object) -> _Report:
    return _Report()


class _Node(NamedTuple):
    """All its lists are by tensor of the exchange. A slot is None if this rank has no such input or result."""

    exchange: Exchange
    dtypes: list[Any]
    input_slots: list[int | None]  # It is None as well if the input does not require grad here.
    result_slots: list[int | None]


@lru_cache(maxsize=64)
def _node_for(own: _Report, texts: tuple[bytes, ...], rank: int) -> _Node:
    """Every rank raises the same errors."""
    read = {text: {tuple(keys): _Entry(*entry) for keys, entry in json.loads(text)} for text in set(texts)}
    reports = [read[text] for text in texts]
    wanted = list({keys: None for report in reports for keys, entry in report.items() if entry.requires_grad})
    by_tensor = [[report.get(keys, _Entry()) for report in reports] for keys in wanted]
    advice = "use torch.no_grad() on all ranks, or pass tensor.detach()"
    for keys, entries in zip(wanted, by_tensor, strict=True):
        for other, entry in enumerate(entries):
            if entry.obstacle:
                place = format_path(("x", *map(literal_eval, keys)))
                raise ValueError(f"{place} requires grad, but on rank {other} {entry.obstacle}; {advice}")
    for other in range(len(texts)) if wanted else ():
        if not any(entries[other].has_result for entries in by_tensor):
            found = f"rank {other} gets no result that requires grad, so it could not join the backward pass"
            raise ValueError(f"{found}; {advice}")
    passed = [
        [None if entry.shape is None else Passed(tuple(entry.shape), entry.parts) for entry in entries]
        for entries in by_tensor
    ]
    return _Node(
        Exchange(rank, len(texts), wanted, [own.inputs.get(keys) for keys in wanted], passed),
        [getattr(load_torch(), next(entry.dtype for entry in entries if entry.dtype)) for entries in by_tensor],
        [own.inputs[keys].slot if reports[rank].get(keys, _Entry()).requires_grad else None for keys in wanted],
        [own.results[keys].slot if keys in own.results else None for keys in wanted],
    )


def _collective(calls: "Calls", stage: Stage, x: Tree) -> Tree:
    torch, member, stage = load_torch(), calls.member, frozen(stage)
    try:
        x = kept_open(x)  # What a container computes from its tensors must be seen by autograd.
    except Exception as error:
        calls.refuse(stage[0], error, False)
    with torch.no_grad():
        call = calls.recipes.read((stage,), x, None)._replace(gradients=Gradients.RECORDED)
        result, number = member.now(lambda: (calls.perform(call), member.wire.finished))
        made = _native.Tensors(None, result, None)
    inputs, results = tensors_of(x), made.arrays()
    marks = bytes(map(requires_grad, inputs))
    own = _report_for(call.tensors.signature, made.signature, marks, member.size, torch.is_grad_enabled())
    if not own.text:
        own.write(stage, member.size, call.tensors, made, marks)
    texts = calls.collective((("gradients",),), np.frombuffer(own.text, np.uint8), None, False)
    try:
        node = _node_for(own, tuple(text.tobytes() for text in texts), member.rank)
    except ValueError as error:
        raise located(error, f"{stage[0]} #{number}") from None
    if node.exchange.keys:
        attach(
            [inputs[slot] for slot in node.input_slots if slot is not None],
            [results[slot] for slot in node.result_slots if slot is not None],
            lambda gradients: calls.in_a_row(lambda: _backward(calls, stage, number, node, gradients)),
        )
    return closed(result)


def _backward(calls: "Calls", stage: Stage, number: int, node: _Node, gradients: Sequence[Any]) -> list[Any]:
    """`number` is the forward call's. Adjoints of different calls may look alike, so the ranks compare that first."""
    if load_torch().is_grad_enabled():
        calls.refuse("backward", RuntimeError(f"{stage[0]} has no second derivative; use create_graph=False"), False)
    numbers = calls.collective((("backward",),), number, None, False)
    for rank, other in enumerate(numbers):
        if other != numbers[0]:
            raise disagreement("the backward pass", 0, f"that of call #{numbers[0]}", rank, f"that of call #{other}")

    remaining, exchange = iter(gradients), node.exchange
    given = [
        None if slot is None else as_input(next(remaining), dtype)
        for slot, dtype in zip(node.result_slots, node.dtypes, strict=True)
    ]
    adjoint = ADJOINTS[stage[0]](exchange, given, *stage[1:])
    found = run_adjoint(adjoint, lambda stages, x, out: calls.collective(stages, x, out, False))
    if found is None:  # Only the root's inputs were read.
        found = [gradient if gradient is None else gradient.zero_() for gradient in exchange.new_gradients()]
    wanted = zip(found, exchange.inputs, node.input_slots, strict=True)
    return [shaped(gradient, view) for gradient, view, slot in wanted if view and slot is not None]
