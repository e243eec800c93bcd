"""The cores and the memory that this process may use, which a container can limit below what the host has.

`launcher/rank.py` runs this file before NumPy loads, so it imports nothing of distcomm.
"""

import math
import os
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def _limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in the named files, for this process's cgroup and for each above it that sets a limit.

    `controller` is empty for version 2 of cgroups. A container may see its own cgroup as the root, so folders that do
    not exist are passed over.
    """
    found = []
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # Version 2 spells "no limit" as "max", and version 1 as -1.
                    text = " ".join((_MOUNT / controller / folder / name).read_text() for name in names)
                    found.append([int(word) for word in text.split()])
    return [numbers for numbers in found if numbers and numbers[0] > 0]


def core_quota() -> int:
    """How many cores' worth of time this process shares with the others of its container."""
    quotas = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([os.cpu_count() or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_cores() -> int:
    return min(len(os.sched_getaffinity(0)), core_quota())


def usable_memory() -> int:
    """In bytes."""
    limits = _limits("", "memory.max") + _limits("memory", "memory.limit_in_bytes")
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])
