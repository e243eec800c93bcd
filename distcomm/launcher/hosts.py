"""Host lists and hostfiles, in either MPI's spelling, turned into a number of ranks for each host."""

import argparse
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

_COMMENT = re.compile(r"#[^\n]*|//[^\n]*|/\*.*?\*/", re.DOTALL)
_NAME = re.compile(r"(?:\w[\w.-]*@)?\w[\w.-]*", re.ASCII)

_COUNTS = ("slots", "count", "cpu")
_OPTIONS = {
    **dict.fromkeys(_COUNTS, "slots"),
    **{spelling: "max_slots" for word in _COUNTS for spelling in (f"max_{word}", f"{word}_max")},
    **dict.fromkeys(("user", "username", "user_name"), "user"),
}
_UNSUPPORTED = {
    "binding": "distcomm binds no rank to a core; remove it, or start the job with mpiexec",
    "ifhn": "name the host by that interface's address, or choose the interface with UCX_NET_DEVICES or FI_TCP_IFACE",
    "port": "give the host's port in ~/.ssh/config",
}


@dataclass(frozen=True)
class _Entry:
    name: str
    slots: int | None
    max_slots: int | None


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --hosts and --hostfile. Either leaves its entries in `args.hosts`."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--hosts", metavar="A:2,B:2", type=lambda text: text.split(","), help="hosts and their slots")
    group.add_argument("--hostfile", metavar="FILE", dest="hosts", type=_read_hostfile, help="the same, one a line")


def _read_hostfile(path: str) -> list[str]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")  # Comments may hold any bytes.
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    lines = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text).split("\n")
    entries = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
    for number, entry in entries.items():
        try:
            _parse(entry)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{path}, line {number}: {error}") from error
    if not entries:
        raise argparse.ArgumentTypeError(f"{path} names no host")
    return list(entries.values())


def _parse(entry: str) -> _Entry:
    def refusal(cause: str) -> ValueError:
        return ValueError(f"bad host {entry!r}: {cause}")

    if "\0" in entry or "\ufffd" in entry:
        raise refusal("it is not UTF-8 text")
    first, *words = re.sub(r"\s*([=:])\s*", r"\1", entry).split() or [""]
    name, colon, count = first.partition(":")
    if name.startswith(("^", "+")):
        raise refusal("excluded (^) and relative (+) hosts are not supported; name the hosts to use")
    if ":" in count:
        raise refusal("it has more than one colon; give an IPv6 host, or an interface, by its name")
    if not _NAME.fullmatch(name):
        raise refusal("write NAME, NAME:SLOTS or NAME slots=SLOTS, with letters, digits, '.', '-' and '_' in NAME")

    options = {"slots": count} if colon else {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise refusal(f"{word!r} is not OPTION=VALUE; write one host an entry, as NAME:SLOTS or NAME slots=SLOTS")
        if not (option := _OPTIONS.get(key.lower().replace("-", "_"))):
            remedy = _UNSUPPORTED.get(key.lower(), "the options are slots=, max_slots= and user=")
            raise refusal(f"{key}= is not supported: {remedy}")
        if options.setdefault(option, value) != value:
            raise refusal(f"it gives {option} twice")

    if (user := options.pop("user", None)) is not None:
        name = name if name.startswith(f"{user}@") else f"{user}@{name}"
        if not _NAME.fullmatch(name):
            raise refusal("it needs one user, whose name has only letters, digits, '.', '-' and '_'")
    for option, value in options.items():
        if not re.fullmatch("[0-9]+", value):
            raise refusal(f"{option} must be a whole number, not {value!r}")
    if colon and not int(count):
        raise refusal("NAME:SLOTS needs at least 1 slot; write slots=0 for a host that gets no rank")
    numbers = {option: int(value) for option, value in options.items()}
    slots, max_slots = numbers.get("slots", numbers.get("max_slots")), numbers.get("max_slots", numbers.get("slots"))
    if (max_slots or 0) < (slots or 0):
        raise refusal("max_slots is less than slots")
    return _Entry(name, slots, max_slots)


def place(entries: list[str], ranks: int) -> dict[str, int]:
    """Ranks per host. Slots fill up in order. The rest is spread over hosts with no count or a higher max_slots."""
    parsed = [_parse(entry) for entry in entries]
    # A list that repeats a bare name, as a scheduler's node file does, has one entry for each slot.
    mentions = Counter(entry.name for entry in parsed)
    bare_slots = int(any(entry.slots is None and mentions[entry.name] > 1 for entry in parsed))
    placed = dict.fromkeys(mentions, 0)
    limits = dict.fromkeys(mentions, 0.0)
    left = ranks
    for entry in parsed:
        taken = min(left, bare_slots if entry.slots is None else entry.slots)
        placed[entry.name] += taken
        left -= taken
        limits[entry.name] += math.inf if entry.max_slots is None else entry.max_slots

    if ranks > (room := sum(limits.values())):
        raise ValueError(f"{ranks} ranks do not fit the hosts' {room:.0f} slots: add hosts or slots")
    while left:
        for name in [name for name in placed if placed[name] < limits[name]][:left]:
            placed[name] += 1
            left -= 1
    return {name: count for name, count in placed.items() if count}
