"""Tied outputs may only receive equal results. Either tied inputs prove that, or the results are compared."""

from collections.abc import Sequence
from hashlib import blake2b

import distcomm._native as _native
from distcomm.tensors.keys import key_text
from distcomm.tensors.overlap import Tie, bytes_at, same_view
from distcomm.tensors.view import View


def repeated_inputs(ties: Sequence[Tie], inputs: Sequence[View], tensors: _native.Tensors) -> list[View] | None:
    """The input at the path of each tie's second output; None unless each is tied to the one at the first's path."""
    by_path = {view.path[1:]: view for view in inputs if view.offsets is None}
    repeated = []
    for tie in ties:
        first, second = (by_path.get(output.path[1:]) for output in tie)
        if not (first and second and first.shape == second.shape and same_view(first, second, tensors)):
            return None
        repeated.append(second)
    return repeated


def digest_with_ties(digest: int, ties: Sequence[Tie]) -> int:
    """The same on all ranks that have the same call with the same ties. Like a call's own digest, it is odd."""
    paths = sorted(key_text((first.path, second.path)) for first, second in ties)
    return int.from_bytes(blake2b(repr((digest, paths)).encode(), digest_size=8).digest()) | 1


def compare(ties: Sequence[Tie], tensors: _native.Tensors) -> None:
    """Each tie's second result has been written to memory of its own. On a GPU, this waits for the current stream."""
    for tie in ties:
        first, second = (bytes_at(tensors.address(output.slot), output) for output in tie)
        if not (first == second).all():
            names = f"{tie.first.name} and {tie.second.name}"
            raise ValueError(f"{names} are the same memory, but their results differ; give each its own tensor")
