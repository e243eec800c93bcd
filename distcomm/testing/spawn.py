"""`run`: launch a job that calls one function on every rank, and bring back the results or the first error."""

import functools
import inspect
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import cloudpickle

from distcomm.errors import DistcommError, PeerError
from distcomm.launcher import launch
from distcomm.plan.arguments import positive

if TYPE_CHECKING:
    from distcomm import Group

Result = TypeVar("Result")

TASK_FILE = "task"


@dataclass(frozen=True)
class Outcome:
    """What a rank leaves in the job's folder, in a file named after the rank."""

    ended_at: float
    result: Any = None
    error: Exception | None = None


def run(fn: Callable[["Group"], Result], ranks: int = 2, timeout: float = 60) -> list[Result]:
    """Call `fn(world)` on `ranks` new processes, and return their results in rank order.

    Raises the first error of any rank, with that rank's traceback as a note, rather than the PeerErrors it caused.
    After `timeout` seconds the job is ended and TimeoutError is raised.
    """
    if not callable(fn):
        raise TypeError(f"run: fn must be callable, not {type(fn).__name__}")
    ranks = positive("run: ranks", ranks)
    failure: Exception
    with tempfile.TemporaryDirectory(prefix="distcomm-") as name:
        folder = Path(name)
        (folder / TASK_FILE).write_bytes(pickle.dumps((sys.path, _pickle_by_value(fn))))
        try:
            code = launch(["-m", "distcomm.testing.worker", name], ranks, timeout=timeout)
            failure = DistcommError(f"run: the job ended with exit code {code}")
        except subprocess.TimeoutExpired:
            failure = TimeoutError(f"run: the job was ended after {timeout} s")
        files = {rank: folder / str(rank) for rank in range(ranks)}
        outcomes = {rank: pickle.loads(file.read_bytes()) for rank, file in files.items() if file.exists()}

    by_time = sorted(outcomes.values(), key=lambda outcome: outcome.ended_at)
    if errors := [outcome.error for outcome in by_time if outcome.error is not None]:
        raise min(errors, key=lambda error: isinstance(error, PeerError))
    if missing := [rank for rank in files if rank not in outcomes]:
        raise type(failure)(f"{failure}, with no result from ranks {missing}")
    return [outcome.result for outcome in outcomes.values()]


def _pickle_by_value(fn: Callable[..., object]) -> bytes:
    """Send the code of `fn`'s module rather than its name: pytest's test modules need not be importable."""
    module = inspect.getmodule(fn.func if isinstance(fn, functools.partial) else fn)
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return bytes(cloudpickle.dumps(fn))
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(fn))
    finally:
        cloudpickle.unregister_pickle_by_value(module)
