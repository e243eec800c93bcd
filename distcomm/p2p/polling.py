"""Waits of a message that its compiled transfer knows nothing of: for a note, a lock, or this rank's own GPU."""

import time
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

Result = TypeVar("Result")

_SPIN, _DOZE_AFTER = 200e-6, 0.2  # seconds


class Poll(NamedTuple):
    """A message's steps yield this to be resumed after a pause, in which their thread attends to other messages."""

    pause: float
    for_peer: bool  # Only then do the peer's leaving and the group's timeout end the wait.


Waiting = Generator[Poll | None, None, Result]


def until(ready: Callable[[], Result], for_peer: bool = True, patience: float = float("inf")) -> Waiting[Result]:
    start = time.monotonic()
    while not (found := ready()) and (waited := time.monotonic() - start) < patience:
        yield Poll(0 if waited < _SPIN else 20e-6 if waited < _DOZE_AFTER else 500e-6, for_peer)
    return found
