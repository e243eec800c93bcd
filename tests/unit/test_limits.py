"""A container's limits, from files laid out as each version of cgroups has them."""

import os

import pytest

from distcomm import limits

HOST_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
VERSION_1 = "4:memory:/docker/a:b\n3:cpu,cpuacct:/docker/a:b\n2:cpuset:/\n0::/\n"


@pytest.mark.parametrize(
    ("memberships", "files", "cores", "memory"),
    [
        ("0::/\n", {"cpu.max": "250000 100000", "memory.max": "4096"}, 3, 4096),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 16, HOST_MEMORY),
        ("0::/job/step\n", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "800000 100000"}, 1, HOST_MEMORY),
        ("0::/job/step\n", {"job/memory.max": "8192", "job/step/memory.max": "max"}, 16, 8192),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2, HOST_MEMORY),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16, HOST_MEMORY),
        (VERSION_1, {"memory/docker/a:b/memory.limit_in_bytes": "4096"}, 16, 4096),
        (VERSION_1, {"memory/memory.limit_in_bytes": "9223372036854771712"}, 16, HOST_MEMORY),
    ],
)
def test_limits(memberships, files, cores, memory, tmp_path, monkeypatch):
    for name, text in {**files, "memberships": memberships.strip()}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(limits, "_MOUNT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert (limits.usable_cores(), limits.usable_memory()) == (cores, memory)
