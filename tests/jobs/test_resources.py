"""Each resource runs out in turn. resource_scenarios.py checks each result, and that no call waits for its timeout."""

import json
import re
from pathlib import Path

import pytest
from support.jobs import Job

from distcomm.launcher.library import Family, find_library

SCENARIOS = Path(__file__).with_name("resource_scenarios.py")
NEW_GROUPS = {"init", "split", "GradientSync"}
LONG_RESULTS = {"all_reduce", "all_gather_list", "all_gather_object", "kernel"}


@pytest.mark.parametrize(
    ("resource", "must_fail", "may_fail", "cause"),
    [
        ("thread", {"async sendrecv"}, set(), "needs a background thread"),
        ("file", set(), set(), None),
        ("disk", set(), set(), None),
        ("memory", LONG_RESULTS, {*NEW_GROUPS, "async sendrecv"}, "MemoryError|Cannot allocate memory|thread"),
        ("communicator", NEW_GROUPS, set(), "MPI cannot make another communicator"),
    ],
    ids=lambda value: value if value in ("thread", "file", "disk", "memory", "communicator") else "",
)
def test_a_result_or_a_clear_error(resource, must_fail, may_fail, cause, tmp_path):
    if resource == "communicator" and find_library().family is Family.OPEN_MPI:
        pytest.skip("Open MPI runs out of memory before it runs out of communicators")
    with Job(SCENARIOS, resource, folder=tmp_path) as job:
        assert job.finish(timeout=120) == 0, job.output
    outcomes = re.findall(r"^(?:rank 1|both), (.+), on rank \d: (.+)$", job.output, re.MULTILINE)
    assert len(outcomes) == 2 * 12 * 2, job.output
    errors = [(call, outcome) for call, outcome in outcomes if outcome != "result"]
    assert must_fail <= {call for call, _ in errors} <= must_fail | may_fail, job.output
    assert all(re.search(cause, outcome) for _, outcome in errors), job.output
    assert ("events are missing from the trace" in job.output) == (resource in ("file", "disk"))
    (trace,) = (tmp_path / "traces").iterdir()
    assert {event["pid"] for event in json.loads(trace.read_text())} == {0, 1}
