"""The errors that involve other ranks, and the wording that all errors share."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Iterable
from contextlib import suppress


class DistcommError(Exception):
    """A call could not be carried out for a reason other than this rank's own arguments."""


class PeerError(DistcommError):
    """Another rank passed a bad argument, closed the group or exited."""


class MismatchError(DistcommError):
    """Ranks disagree on the call, its arguments or its tensors."""


class CollectiveTimeout(DistcommError):
    """Ranks did not arrive within the group's `timeout`. `missing` lists them."""

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


class IntegerOverflow(ValueError, OverflowError):
    """A Python int is too large to travel."""


class RequiresGrad(ValueError):
    """A PyTorch tensor requires grad. A call that has an adjoint takes this as its cue, and does not raise it."""


class PeerOverflow(PeerError, OverflowError):
    """Another rank's is. Every rank can so catch an int that is too large as an OverflowError."""


def print_error(line: str) -> None:
    """The newline goes in the same write, or on an unbuffered stream another rank's output could come before it."""
    with suppress(OSError, ValueError):  # The program may have closed the stream.
        print(f"{line}\n", end="", file=sys.stderr)


def warn(message: str) -> None:
    """Reports that a side task has failed. That must not end the call, even where warnings are errors."""
    try:
        warnings.warn(f"distcomm: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning as warning:
        print_error(str(warning))


def name_ranks(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    shown = ", ".join(map(str, listed[:16])) + (f" and {len(listed) - 16} more" if len(listed) > 16 else "")
    return f"rank {shown}" if len(listed) == 1 else f"ranks {shown}"


def raised_by_handler(error: BaseException) -> bool:
    """Whether a signal handler raised it. Such an error must reach the caller as it is, whatever its type.

    Python passes a handler the frame that it interrupts, which no ordinary call does.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        names, rest, _, values = inspect.getargvalues(frame)
        packed = values.get(rest) if rest else ()
        given = [*map(values.get, names), *(packed if isinstance(packed, tuple) else ())]
        if frame.f_back and any(argument is frame.f_back for argument in given):
            return True
    return False


def located(error: Exception, place: str) -> Exception:
    """A bad argument's error, with `place` ahead of its message. Other errors pass unchanged."""
    for kind in (IntegerOverflow, OverflowError, MemoryError, TypeError, ValueError):
        if isinstance(error, kind) and not raised_by_handler(error):
            return kind(f"{place}: {str(error) or 'out of memory'}")  # Only a MemoryError comes with no text.
    return error
