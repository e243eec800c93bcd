"""Small facts that ranks tell each other over plain MPI, as JSON: while a group starts, and in rare checks."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from distcomm.errors import IntegerOverflow, PeerError, PeerOverflow, name_ranks
from distcomm.host.mpi import Channel
from distcomm.plan.reports import disagreement


class Refused(Exception):
    """All ranks stop the call at the same point, each with its own error, so the group is still in step."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def share(channel: Channel, **fields: Any) -> list[Any]:
    """Every rank's fields. All ranks must be known to be here."""
    return [json.loads(text) for text in channel.all_gather(json.dumps(fields).encode())]


def quoted(error: BaseException | None) -> str | None:
    return None if error is None else f"{type(error).__name__}: {error}"


def peer_error(failed: Sequence[int], text: str) -> PeerError:
    """`text` quotes the error of the first of those ranks."""
    others = f" (and so did {name_ranks(failed[1:])})" if failed[1:] else ""
    kind = PeerOverflow if text.startswith(IntegerOverflow.__name__) else PeerError
    return kind(f"rank {failed[0]} failed{others} with {text}")


def check_failures(said: Sequence[Any]) -> None:
    if failed := [rank for rank, fields in enumerate(said) if fields.get("error")]:
        raise peer_error(failed, said[failed[0]]["error"])


def together(channel: Channel, action: Callable[[], Any]) -> list[Any]:
    """What `action` gives on each rank, as JSON values. If it raises on any, the call is refused on all."""
    result, failure = None, None
    try:
        result = action()
    except Exception as error:
        failure = error
    said = share(channel, result=result, error=quoted(failure))
    try:
        check_failures(said)
    except PeerError as error:
        raise Refused(failure or error) from None
    return [fields["result"] for fields in said]


def check_same(said: Sequence[Any], field: str, subject: str) -> None:
    for rank, fields in enumerate(said):
        if fields[field] != said[0][field]:
            raise disagreement(subject, 0, said[0][field], rank, fields[field])
