"""The `world` fixture, seen from outside real pytest sessions."""

import shutil
from pathlib import Path

import pytest
from support.commands import output_of, write

RECORD_OUTCOMES = """
def pytest_runtest_logreport(report):
    from mpi4py import MPI

    if report.when == "call" or not report.passed:
        outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
        with open(f"outcomes{MPI.COMM_WORLD.rank}", "a") as file:
            print(report.head_line, report.when, outcome, file=file)
"""


def run_pytest(folder, ranks, exit_code):
    write(folder / "pytest.ini", "")
    return output_of("distcomm", "run", "-n", ranks, "-m", "pytest", "--with-mpi", folder=folder, exit_code=exit_code)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("session")
    shutil.copy(Path(__file__).with_name("drifting_suite.py"), folder / "test_drifting.py")
    write(folder / "conftest.py", RECORD_OUTCOMES)
    return folder, run_pytest(folder, ranks=3, exit_code=1)


@pytest.mark.parametrize("rank", range(3))
def test_every_rank_sees_the_same_outcomes(session, rank):
    folder, output = session
    assert (folder / f"outcomes{rank}").read_text().splitlines() == [
        "test_fails_before_its_collective call failed",
        "test_fails_after_its_collective call failed",
        "test_fails_while_peers_wait_in_a_subgroup call failed",
        "test_fails_by_returning_early call failed",
        "test_fails_with_no_world call failed",
        "test_errs_in_setup setup failed",
        "test_errs_in_teardown call passed",
        "test_errs_in_teardown teardown failed",
        "test_skips_midway call skipped",
        "test_skips_by_marker setup skipped",
        "test_xfails_on_one_rank call xfailed",
        "test_passes_on_a_fresh_group[0] call passed",
        "test_passes_on_a_fresh_group[1] call passed",
    ], output


def test_there_is_one_report_and_it_shows_the_cause(session):
    _, output = session
    assert output.count(" FAILURES ") == 1
    report = output.partition("_ test_fails_before_its_collective _")[2].partition("_ test_fails_after")[0]
    assert report.count("E       AssertionError: the one cause") == 1
    assert "The report above is from rank 1" in report
    assert "rank 2 failed in call: distcomm" in report
    assert "output of rank 1" in report


def test_ranks_that_collect_different_tests_are_stopped(tmp_path):
    suite = "import os, pytest\n@pytest.mark.parametrize('n', [os.getpid()])\ndef test_it(world, n): ..."
    write(tmp_path / "test_random.py", suite)
    assert "ranks [1] did not collect the same tests" in run_pytest(tmp_path, ranks=2, exit_code=4)


def test_with_no_launcher_only_the_fixture_starts_mpi(tmp_path):
    suite = """
import sys
def test_first(): assert "mpi4py.MPI" not in sys.modules
def test_second(world): assert world.size == 1
"""
    write(tmp_path / "test_alone.py", suite)
    assert "2 passed" in output_of("pytest", folder=tmp_path)
