"""Measures of memory and of network traffic, from Linux's counters."""

import ctypes
from pathlib import Path
from typing import Any

from distcomm.bench.case import Call, Meter


def proc_bytes(path: str, name: str) -> int:
    fields = dict(line.split(":", 1) for line in Path(path).read_text().splitlines())
    return 1024 * int(fields[name].split()[0])


def _extra_mebibytes(call: Call) -> float:
    ctypes.CDLL(None).malloc_trim(0)  # freed memory that is still resident would hide an allocation
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = proc_bytes("/proc/self/status", "VmRSS")
    call()
    call()
    return (proc_bytes("/proc/self/status", "VmHWM") - before) / 2**20


EXTRA_MEMORY = Meter("extra MiB", _extra_mebibytes)


def _bytes_sent() -> dict[str, int]:
    rows = (line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return {name.strip(): int(counters.split()[8]) for name, counters in rows if name.strip() != "lo"}


def link_traffic(comm: Any, speaks_for_host: bool, least: float) -> Meter:
    """Bytes that leave all hosts, as a multiple of `least`."""

    def read(call: Call) -> float:
        before = _bytes_sent()
        comm.Barrier()
        call()
        comm.Barrier()
        # The busiest interface only: a bond or a VLAN counts the same bytes again.
        sent = max((total - before[name] for name, total in _bytes_sent().items()), default=0)
        return float(comm.allreduce(sent if speaks_for_host else 0) / least)

    return Meter("link bytes / least", read)
