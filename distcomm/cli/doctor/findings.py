"""What a check finds, and how it is printed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from distcomm.errors import name_ranks


@dataclass(frozen=True)
class Finding:
    """A warning costs speed or a feature. A problem stops jobs."""

    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str
    remedy: str = ""


def ok(subject: str, text: str) -> Finding:
    return Finding("ok", subject, text)


def warning(subject: str, text: str, remedy: str) -> Finding:
    return Finding("warning", subject, text, remedy)


def problem(subject: str, text: str, remedy: str) -> Finding:
    return Finding("problem", subject, text, remedy)


def show(findings: Iterable[Finding], aloud: bool = True) -> bool:
    """Print each finding as it comes, since the next check may hang. Returns whether none is a problem."""
    healthy = True
    for finding in findings:
        healthy &= finding.level != "problem"
        if aloud:
            remedy = f"\n{'':25}remedy: {finding.remedy}" if finding.remedy else ""
            print(f"{finding.level:8}{finding.subject:17}{finding.text}{remedy}", flush=True)
    return healthy


def by_rank(values: Iterable[str]) -> str:
    """The value that all ranks have, or else each value with its ranks."""
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(rank)
    if len(ranks) == 1:
        return next(iter(ranks))
    return "; ".join(f"{name_ranks(holders)}: {value}" for value, holders in ranks.items())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
