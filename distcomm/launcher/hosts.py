"""Host lists and hostfiles, in either MPI's spelling, turned into a number of ranks for each host."""

import argparse
import re
from pathlib import Path

_ENTRY = re.compile(r"(?P<name>\w[\w.@-]*)(?:(?::|\s+slots=)(?P<slots>[1-9]\d*))?", re.ASCII)


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --hosts and --hostfile. Either leaves its entries in `args.hosts`."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--hosts", metavar="A:2,B:2", type=lambda text: text.split(","), help="hosts and their slots")
    group.add_argument("--hostfile", metavar="FILE", dest="hosts", type=_read_hostfile, help="the same, one a line")


def _read_hostfile(path: str) -> list[str]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return [entry for line in lines if (entry := line.partition("#")[0].strip())]


def place(entries: list[str], ranks: int) -> dict[str, int]:
    """Ranks per host. Hosts with a slot count fill up in order; those without share the rest evenly."""
    slots: dict[str, int] = {}
    for entry in entries:
        match = _ENTRY.fullmatch(entry.strip())
        if not match:
            raise ValueError(f"bad host {entry!r}: write NAME, NAME:SLOTS or NAME slots=SLOTS")
        slots[match["name"]] = slots.get(match["name"], 0) + int(match["slots"] or 0)

    placed = {}
    left = ranks
    for name, count in slots.items():
        placed[name] = min(count, left)
        left -= placed[name]
    unlimited = [name for name, count in slots.items() if not count]
    if left and not unlimited:
        raise ValueError(f"{ranks} ranks do not fit the hosts' {ranks - left} slots: add hosts or slots")
    for index, name in enumerate(unlimited):
        placed[name] = len(range(index, left, len(unlimited)))
    return {name: count for name, count in placed.items() if count}
