"""When `distcomm run` ends a job, and with which code. The clock is the test's own."""

import math
import signal

import pytest

from distcomm.launcher.messages import Status
from distcomm.launcher.verdict import Verdict

GONE = {"started_mpi": True, "finished": True, "exited": True}


@pytest.mark.parametrize(
    ("signals", "status", "at", "deadline", "code"),
    [
        ([], {"code": 5, "finished": True}, 10, 13, 5),
        ([], {"code": 5}, 10, 18, 5),  # Its exit handlers hang.
        ([], {"code": -signal.SIGSEGV, **GONE}, 10, 13, 139),
        ([], {"finished": True, "exited": True}, 10, math.inf, None),  # Nobody uses MPI.
        ([signal.SIGTERM], {"code": 1, "raised": True, **GONE}, 10, 603, 1),
        ([signal.SIGTERM], {"code": -signal.SIGSEGV, **GONE}, 10, 13, 139),
        ([signal.SIGTERM], GONE, 10, math.inf, 0),
        ([signal.SIGUSR1, signal.SIGTERM], {"code": 143, **GONE}, 10, math.inf, 143),
        ([signal.SIGUSR1], {"code": 2, **GONE}, 10, 603, 2),
        ([signal.SIGUSR1], {"code": 2, **GONE}, 700, 703, 2),
        ([signal.SIGUSR1], {"code": 1, "raised": True, **GONE}, 10, 13, 1),
        ([signal.SIGCONT], {"code": 2, **GONE}, 10, 13, 2),
        ([signal.SIGINT], {}, 1, 5, 130),
        ([signal.SIGTERM, signal.SIGINT], {}, 1, -math.inf, 130),
    ],
)
def test_one_of_two_ranks(signals, status, at, deadline, code):
    verdict = Verdict(2)
    for number in signals:
        verdict.note_signal(number, 0)
    verdict.note_statuses([Status(1, **status)], at)
    assert (verdict.deadline(), verdict.code()) == (deadline, code)


def test_a_handlers_code_comes_before_an_unhandled_signal():
    verdict = Verdict(2)
    verdict.note_signal(signal.SIGTERM, 0)
    verdict.note_statuses([Status(1, code=-signal.SIGTERM, **GONE)], 1)
    verdict.note_statuses([Status(0, code=99, finished=True)], 50)
    assert (verdict.deadline(), verdict.code()) == (53, 99)
