"""The description round, which follows a header round that failed: every rank says in full what it was asked to do."""

import json
import struct
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from distcomm.errors import PeerError, name_ranks
from distcomm.plan.matching import disagreement
from distcomm.transports.mpi import Channel

_SUMMARY = struct.Struct("16sq")  # a description's hash and length; a byte of flags follows


class Descriptions:
    """What every rank said. Ranks that said the same share one copy, and it travels once."""

    def __init__(self, channel: Channel, own: bytes, dry: bool = False, insisted: bool = False) -> None:
        summary = _SUMMARY.pack(blake2b(own, digest_size=16).digest(), len(own))
        heard = channel.all_gather_fixed(summary + bytes([dry + 2 * insisted]))
        # Whether a rank only plans is no part of the digest, so that a bound step matches an ordinary call.
        summaries, self.dry = [each[:-1] for each in heard], [bool(each[-1] & 1) for each in heard]
        self.insisted = any(each[-1] & 2 for each in heard)  # some rank declined a blueprint that it might have used
        speakers: dict[bytes, int] = {}
        self.speaker = [speakers.setdefault(summary, rank) for rank, summary in enumerate(summaries)]
        self.identity = blake2b(b"".join(summaries), digest_size=16).digest()
        self._texts = [own]
        if len(speakers) > 1:
            sizes = [_SUMMARY.unpack(summaries[rank])[1] * (first == rank) for rank, first in enumerate(self.speaker)]
            self._texts = channel.all_gather_sized(own[: sizes[channel.rank]], sizes)

    @property
    def digest(self) -> int:
        """What the ranks post in their headers to say that all of this still holds. Never 0, which is a refusal."""
        return int.from_bytes(self.identity[:8]) | 1

    def read(self) -> list[Any]:
        parsed = {rank: json.loads(self._texts[rank]) for rank in set(self.speaker)}
        return [parsed[rank] for rank in self.speaker]


def describe(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def describe_failure(error: BaseException) -> bytes:
    return describe(error=f"{type(error).__name__}: {error}")


def share(channel: Channel, **fields: Any) -> list[Any]:
    """Every rank's fields. All ranks must be known to be here."""
    return Descriptions(channel, describe(**fields)).read()


def check_failures(said: Sequence[Any]) -> None:
    failed = [rank for rank, fields in enumerate(said) if fields.get("error")]
    if failed:
        others = f" (and so did {name_ranks(failed[1:])})" if failed[1:] else ""
        raise PeerError(f"rank {failed[0]} failed{others} with {said[failed[0]]['error']}")


def check_same(said: Sequence[Any], field: str, subject: str) -> None:
    for rank, fields in enumerate(said):
        if fields[field] != said[0][field]:
            raise disagreement(subject, 0, said[0][field], rank, fields[field])
