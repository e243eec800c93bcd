"""Fused tensor collectives for Python over MPI."""

from importlib.metadata import version as _version
from importlib.util import find_spec as _find_spec

if _find_spec("distcomm._native") is None:
    raise ImportError(
        f"distcomm's compiled core is missing from {__path__[0]}. If that is a source checkout, "
        "run Python from another folder, or install the checkout with `pip install -e .`"
    )

from distcomm.errors import CollectiveTimeout, DistcommError, MismatchError, PeerError
from distcomm.gradient_sync import GradientSync
from distcomm.group.group import Group, init
from distcomm.ops import (
    concat,
    concat_by_numel,
    repeat,
    sequence_concat,
    sequence_split,
    split,
    split_by_numel,
    stack,
    tile,
    tile_grad,
    unstack,
)
from distcomm.pipeline import BoundStep, Pipeline
from distcomm.runtime.work import Work
from distcomm.tensors.layout import Layout
from distcomm.tensors.ragged import Ragged

__version__ = _version("distcomm")
__all__ = [
    "BoundStep",
    "CollectiveTimeout",
    "DistcommError",
    "GradientSync",
    "Group",
    "Layout",
    "MismatchError",
    "PeerError",
    "Pipeline",
    "Ragged",
    "Work",
    "concat",
    "concat_by_numel",
    "init",
    "repeat",
    "sequence_concat",
    "sequence_split",
    "split",
    "split_by_numel",
    "stack",
    "tile",
    "tile_grad",
    "unstack",
]
