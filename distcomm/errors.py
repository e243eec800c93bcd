"""The errors that involve other ranks, and the wording that all errors share."""

from collections.abc import Iterable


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


def name_ranks(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    shown = ", ".join(map(str, listed[:16])) + (f" and {len(listed) - 16} more" if len(listed) > 16 else "")
    return f"rank {shown}" if len(listed) == 1 else f"ranks {shown}"


def located(error: Exception, place: str) -> Exception:
    """A bad argument's error, with `place` ahead of its message. Other errors pass unchanged."""
    for kind in (MemoryError, TypeError, ValueError):
        if isinstance(error, kind):
            return kind(f"{place}: {error}")
    return error
