"""Each file of configs/, in a real job, and the trace that one of them asks for."""

import json
from dataclasses import replace

import pytest
from support.commands import REPOSITORY, output_of, write

from distcomm.settings import Settings

CONFIGS = REPOSITORY / "configs"
EXPECTED = {
    "laptop.toml": Settings(transport="shm", timeout=300.0),
    "cpu-cluster.toml": Settings(),
    "gpu-cluster.toml": Settings(gpu_transport="nccl", ordered=False, timeout=600.0),
    "debug.toml": Settings(timeout=30.0, trace="distcomm-trace"),
}

SHOW_SETTINGS = """
import distcomm
world = distcomm.init()
print(str(world.all_reduce(world.rank + 1)) + ' ' + str(world._member.site.settings))
"""

# Rank 1 is held back until rank 0 is about to call, so the wait does not depend on the machine's load.
SLOW_RANK = """
import time, numpy as np, distcomm
world = distcomm.init()
x = np.ones(1000, np.float32)
world.all_reduce(x)
if world.rank == 0:
    world.send(x, to=1)
else:
    world.recv(source=0)
    time.sleep(1)
world.all_reduce(x)
"""


@pytest.mark.parametrize("name", sorted(file.name for file in CONFIGS.iterdir()))
def test_a_job_runs_with_the_files_settings(name, tmp_path):
    script = write(tmp_path / "show.py", SHOW_SETTINGS)
    env = {"DISTCOMM_CONFIG": str(CONFIGS / name)}
    output = output_of("distcomm", "run", "-n", 2, script, folder=tmp_path, env=env)
    expected = EXPECTED[name]
    expected = replace(expected, trace=expected.trace and str(tmp_path / expected.trace))
    assert output.count(f"3 {expected}") == 2, output


def test_a_trace_shows_who_waited_for_the_slow_rank(tmp_path):
    script = write(tmp_path / "slow.py", SLOW_RANK)
    output_of("distcomm", "run", "-n", 2, script, env={"DISTCOMM_TRACE": str(tmp_path / "trace")})
    (file,) = (tmp_path / "trace").iterdir()
    events = json.loads(file.read_text())
    assert {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"} == {0: "rank 0", 1: "rank 1"}
    calls = [event for event in events if event["ph"] != "M"]
    assert all(
        call["ph"] == "X" and {type(call[key]) for key in ("pid", "tid", "ts", "dur")} == {int} for call in calls
    )

    last = {call["pid"]: call for call in calls if call["name"] == "all_reduce"}
    prompt, slow = last[0], last[1]
    for call in (prompt, slow):
        assert (call["args"]["call"], call["args"]["bytes"], call["args"]["transport"]) == (2, 4000, "shm")
    assert prompt["ts"] < slow["ts"] < prompt["ts"] + prompt["dur"]
    assert slow["args"]["waited_us"] < prompt["dur"] / 2 < prompt["args"]["waited_us"] <= prompt["dur"]
