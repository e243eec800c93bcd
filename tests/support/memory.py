"""This process's use of memory and descriptors, as Linux reports it."""

import gc
import os
import threading
from pathlib import Path

import pytest

MIB = 2**20

measures_memory = pytest.mark.skipif(
    "libasan" in Path("/proc/self/maps").read_text(), reason="AddressSanitizer holds on to freed memory"
)


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def resident():
    gc.collect()
    return _status("VmRSS")


def peak_growth(function):
    """How far resident memory rises while `function` runs. A thread samples it, since sandboxes hide the peak."""
    start, finished = _status("VmRSS"), threading.Event()
    samples = []

    def sample():
        while not finished.wait(0.001):
            samples.append(_status("VmRSS"))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        function()
    finally:
        finished.set()
        sampler.join()
    return max([*samples, _status("VmRSS")]) - start


def handles():
    """Open descriptors, threads and shared mappings."""
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    return len(os.listdir("/proc/self/fd")), threading.active_count(), sum(line.split()[1][3] == "s" for line in maps)
