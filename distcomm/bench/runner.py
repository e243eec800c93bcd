"""Runs the chosen cases on the ranks of this job."""

import gc
import time
from typing import Any

from distcomm.bench.case import Skip
from distcomm.bench.entry import Entry
from distcomm.bench.job import Job
from distcomm.bench.report import Report
from distcomm.bench.results import Result
from distcomm.bench.timer import Alone, Effort, Team, describe, first_problem, measure


def run(job: Job, suites: dict[str, list[Entry]], effort: Effort, report: Report) -> list[Result]:
    """Every case's result on rank 0; elsewhere those of the local cases are missing."""
    results = []
    for suite, entries in suites.items():
        rows = []
        for entry in entries:
            report.begin_case(f"{suite}/{entry.name}")
            if job.rank == 0 or not entry.local:
                with job.cleanup:
                    rows.append(_run_case(job, suite, entry, effort))
                gc.collect()  # cycles would keep this case's gigabytes into the next
            if entry.local:
                _sleep_until_all_arrive(job.comm)
        report.show_suite(suite, rows)
        results += rows
    return results


def _run_case(job: Job, suite: str, entry: Entry, effort: Effort) -> Result:
    team: Team = Alone() if entry.local else job.world
    problem = None
    try:
        case = entry.build(job)
    except Skip as skip:
        return Result(suite, entry.name, skipped=str(skip))
    except Exception as error:
        problem = describe(error)
    if problem := first_problem(team, problem):
        return Result(suite, entry.name, problems=[f"set-up: {problem}"])
    return Result.of(suite, entry.name, case, *measure(case, team, effort, job.device.finished))


def _sleep_until_all_arrive(comm: Any) -> None:
    """A barrier that spins would take a core, or memory bandwidth, from the rank that is being timed."""
    arrival = comm.Ibarrier()
    while not arrival.Test():
        time.sleep(0.02)
