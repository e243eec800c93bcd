"""Keeping the ranks of a pytest session in step.

A rank closes a test's groups as soon as the test goes wrong on it, or ends, which releases any peer that waits there.
Then the ranks compare verdicts on a group of their own, and all log the reports of the rank that matters most.
"""

import enum
import io
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

import distcomm
from distcomm.runtime.members import Member, open_members

WORLD = pytest.StashKey[distcomm.Group]()

_PATIENCE_SECONDS = 1800  # a short DISTCOMM_TIMEOUT is meant for the tests' own calls


class Weight(enum.IntEnum):
    """Of two ranks' verdicts on a test, the heavier one stands."""

    PASSED = 0
    KNOCK_ON = 1  # a failure that another rank's skip or failure would explain
    SKIPPED = 2  # expected failures too
    FAILED = 3


@dataclass
class Verdict:
    """How a test went on one rank."""

    weight: Weight = Weight.PASSED
    summary: str = "passed"
    reports: tuple[dict[str, Any], ...] = ()


def uses_world(item: pytest.Item) -> bool:
    return "world" in getattr(item, "fixturenames", ())


class Lockstep:
    """The hooks of a session that runs on several ranks."""

    def __init__(self, session: pytest.Session) -> None:
        self._config = session.config
        self._control = distcomm.init(timeout=_PATIENCE_SECONDS)
        self._config.add_cleanup(self._leave)
        self._verdict = Verdict()
        self._lasting: set[Member] = set()  # groups that are not the current test's
        self._check_same_tests(session)
        self._terminal = self._config.get_terminal_writer()
        self._screen = self._terminal._file
        if self._control.rank:
            self._terminal._file = io.StringIO()

    def _leave(self) -> None:
        """A rank that exits with a failure code soon ends the job, so all wait until rank 0 has made its report."""
        with self._control, suppress(distcomm.DistcommError):
            self._control.barrier()

    def _check_same_tests(self, session: pytest.Session) -> None:
        collected = self._control.all_gather_object(([item.nodeid for item in session.items], session.testsfailed))
        if differing := [rank for rank, tests in enumerate(collected) if tests != collected[0]]:
            raise pytest.UsageError(
                f"ranks {differing} did not collect the same tests, in the same order, as rank 0: "
                "look for parameters that are random, depend on the rank or come from a set"
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._verdict = Verdict()
        self._lasting = set(open_members())
        # Made ahead of the fixtures, since a rank that skips or fails in one would never join.
        if uses_world(item):
            item.stash[WORLD] = distcomm.init()
        try:
            reports = runtestprotocol(item, log=False, nextitem=nextitem)
        finally:
            self._close_groups(item)
            if WORLD in item.stash:
                del item.stash[WORLD]
        for report in self._agree(reports):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, object, object]:
        before = set(open_members())
        try:
            return (yield)
        finally:
            if request.scope != "function":
                self._lasting |= set(open_members()) - before

    def _close_groups(self, item: pytest.Item) -> None:
        if WORLD in item.stash:
            for member in set(open_members()) - self._lasting:
                member.close()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.passed:
            return report
        self._close_groups(item)
        error = call.excinfo.value if call.excinfo else None
        if self._verdict.weight is not Weight.PASSED and isinstance(error, distcomm.DistcommError):
            report.outcome, report.longrepr = "passed", None  # a teardown met a group that was closed here
            return report
        # No error means a strict xfail that passed here; it may have failed, as expected, elsewhere.
        knock_on = error is None or isinstance(error, distcomm.PeerError)
        weight = Weight.SKIPPED if report.skipped else Weight.KNOCK_ON if knock_on else Weight.FAILED
        if weight > self._verdict.weight:
            cause = call.excinfo.exconly() if call.excinfo else report.longreprtext
            self._verdict = Verdict(weight, f"{report.outcome} in {report.when}: {cause.splitlines()[0]}")
        return report

    def _agree(self, reports: list[pytest.TestReport]) -> list[pytest.TestReport]:
        config, hook = self._config, self._config.hook
        if self._verdict.weight is not Weight.PASSED:
            self._verdict.reports = tuple(hook.pytest_report_to_serializable(config=config, report=r) for r in reports)
        verdicts = self._control.all_gather_object(self._verdict)
        rank = max(range(len(verdicts)), key=lambda rank: verdicts[rank].weight)
        if verdicts[rank].weight is Weight.PASSED:
            return reports
        agreed = [hook.pytest_report_from_serializable(config=config, data=data) for data in verdicts[rank].reports]
        overview = "\n".join(f"rank {peer} {verdict.summary}" for peer, verdict in enumerate(verdicts))
        for report in agreed:
            if report.failed:
                report.sections.insert(0, (f"The report above is from rank {rank}", overview))
        return agreed

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self) -> None:
        self._terminal._file = self._screen

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        self._terminal._file = self._screen  # `pytest.exit` comes this way, perhaps on this rank alone
