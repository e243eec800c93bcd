"""Real jobs that go wrong: the exit code, the message, that the job ends by itself, and what it leaves behind.

They run on the MPI of the environment that runs pytest.
"""

import contextlib
import os
import re
from pathlib import Path

import pytest
from support.jobs import Job, can_mount, with_own_shm

from distcomm.launcher.library import Family, find_library

SCENARIOS = Path(__file__).with_name("fault_scenarios.py")
LIMIT = 10  # Seconds from a fault to the end of the job.
MPIS_OWN_FILES = ("mpich_", "sm_segment", "vader_", "ucx_", "osc_")

# pytest-mpi skips a test whose whole id is "mpi".
transports = pytest.mark.parametrize("transport", ["shm", "mpi"], ids="over {}".format)


@contextlib.contextmanager
def launched(folder, *arguments, transport="shm", **options):
    """Where it can, it gives the job a /dev/shm of its own, to which no other program adds files."""
    shm = folder / "shm" if can_mount() else Path("/dev/shm")
    shm.mkdir(exist_ok=True)
    options.setdefault("prefix", with_own_shm(["-n", "--bind", str(shm)]) if can_mount() else ())
    before = set(os.listdir(shm))
    with Job(SCENARIOS, *arguments, folder=folder, env={"DISTCOMM_TRANSPORT": transport}, **options) as job:
        yield job
    assert "AssertionError" not in job.output
    assert [name for name in set(os.listdir(shm)) - before if not name.startswith(MPIS_OWN_FILES)] == []


def outcome(folder, *arguments, **options):
    """The exit code and the output of a job that ends within the limit of its fault."""
    with launched(folder, *arguments, **options) as job:
        job.wait_for("fault committed")
        return job.finish(LIMIT), job.output


def assert_succeeds(folder, *arguments, finishers=2, **options):
    with launched(folder, *arguments, **options) as job:
        assert job.finish() == 0, job.output
    assert job.output.count("finished") == finishers, job.output
    return job.output


@pytest.fixture(scope="module", autouse=True)
def late_job(request, tmp_path_factory):
    """It sleeps for a minute, so it does that beside the other tests."""
    if not any("late_job" in item.name for item in request.session.items):
        yield None
        return
    with Job(SCENARIOS, "late", folder=tmp_path_factory.mktemp("late")) as job:
        yield job


@pytest.mark.parametrize(
    ("fault", "call", "options", "shown"),
    [
        ("raise", "barrier", {}, "Traceback.*RuntimeError: the model diverged"),
        ("raise", "sleep", {"launcher": "distcomm"}, "Traceback.*RuntimeError: the model diverged"),
        ("raise", "recv", {"transport": "mpi", "ranks": 3}, "Traceback.*RuntimeError: the model diverged"),
        ("interrupt", "all_reduce", {}, "Traceback.*KeyboardInterrupt"),
        ("exit", "all_reduce", {}, "PeerError.*rank 1"),
        ("exit 3", "barrier", {"transport": "mpi"}, ""),
        ("os._exit", "barrier", {}, ""),
        ("kill", "async", {}, ""),
        ("segfault", "barrier", {"transport": "mpi", "launcher": "distcomm"}, ""),
    ],
    ids=str,
)
def test_a_fault_before_a_call_ends_the_job(tmp_path, fault, call, options, shown):
    code, output = outcome(tmp_path, "before_a_call", fault, call, **options)
    assert code != 0 and re.search(shown, output, re.DOTALL), output


@transports
@pytest.mark.parametrize(("fault", "shown"), [("raise", "the model diverged"), ("exit", "rank 1"), ("kill", "")])
def test_a_fault_in_mid_call_ends_the_job(tmp_path, fault, shown, transport):
    code, output = outcome(tmp_path, "in_mid_call", fault, transport=transport)
    assert code != 0 and shown in output, output


@pytest.mark.parametrize(("call", "transport"), [("all_reduce", "shm"), ("split", "mpi"), ("async", "mpi")])
def test_a_rank_exits_while_others_call(tmp_path, call, transport):
    _, output = outcome(tmp_path, "handled", "exit", call, transport=transport, ranks=3)
    for label in ("first", "next"):
        assert len(re.findall(f"{label}: PeerError.*rank 1", output)) == 2, output


@pytest.mark.parametrize("call", ["recv", "send"])
def test_a_rank_exits_instead_of_answering(tmp_path, call):
    _, output = outcome(tmp_path, "handled", "exit", call)
    assert re.search("first: PeerError.*rank 1", output), output


@transports
def test_a_rank_closes_in_mid_call(tmp_path, transport):
    with launched(tmp_path, "closed_in_mid_call", transport=transport) as job:
        job.finish()
    assert re.search("first: PeerError.*rank 1", job.output), job.output


@pytest.mark.parametrize(
    ("call", "transport", "ranks"), [("all_reduce", "shm", 3), ("async", "mpi", 4), ("recv", "shm", 2)]
)
def test_a_rank_never_arrives(tmp_path, call, transport, ranks):
    """The others handle the timeout and return. That must end the job, not wait for the lost rank."""
    code, output = outcome(tmp_path, "handled", "sleep", call, transport=transport, ranks=ranks)
    assert code != 0 and "first: CollectiveTimeout missing=[1]" in output, output
    assert re.search("next: (CollectiveTimeout|PeerError)", output), output


@transports
def test_a_rank_stalls_in_mid_call(tmp_path, transport):
    code, output = outcome(tmp_path, "in_mid_call", "stop", "handled", transport=transport)
    assert code != 0 and "first: CollectiveTimeout missing=[1]" in output, output


def test_an_unfinished_result_is_not_freed(tmp_path):
    """A message that was given up on may still land in it."""
    _, output = outcome(tmp_path, "gives_up_on_a_new_result", transport="mpi")
    assert "first: CollectiveTimeout" in output and "2 MB held" in output, output


def test_a_rank_never_joins_a_new_group(tmp_path):
    code, output = outcome(tmp_path, "never_joins")
    assert code != 0 and "CollectiveTimeout" in output, output


@pytest.mark.parametrize(
    ("call", "options"),
    [("barrier", {}), ("async", {"transport": "mpi"}), ("exchange", {"launcher": "distcomm"}), ("split", {"ranks": 3})],
    ids=str,
)
def test_ctrl_c(tmp_path, call, options):
    with launched(tmp_path, "waiting", call, **options) as job:
        job.wait_for("waiting", options.get("ranks", 2))
        job.interrupt()
        assert job.finish(LIMIT) != 0, job.output


def test_an_unhandled_mismatch_says_how_to_fix_the_script(tmp_path):
    with launched(tmp_path, "disagree") as job:
        assert job.finish() != 0
    holds = r"rank 0 has float32 \(10, 64\), rank 1 has float32 \(10, 32\)"
    assert re.search(rf"MismatchError: all_reduce #\d+: ranks disagree on \[.fc\.weight.\]: {holds}", job.output)


@pytest.mark.parametrize(("launcher", "ranks"), [("mpiexec", 3), ("python", 1)])
def test_a_good_job_ends_quietly_without_closing(tmp_path, launcher, ranks):
    output = assert_succeeds(tmp_path, "ends_normally", launcher=launcher, ranks=ranks, finishers=ranks)
    assert output == "finished\n" * ranks


def test_compiled_code_may_finalize_mpi(tmp_path):
    assert assert_succeeds(tmp_path, "finalizes_mpi_in_c") == "finished\n" * 2


@transports
def test_exit_drains_work_that_peers_wait_for(tmp_path, transport):
    assert_succeeds(tmp_path, "work_pending", transport=transport, finishers=1)


def test_exit_waits_for_the_thread_that_ends_the_last_message(tmp_path):
    assert_succeeds(tmp_path, "last_note_is_slow")


@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_exit_with_work_that_cannot_finish(tmp_path, call):
    _, output = outcome(tmp_path, "work_that_cannot_finish", call)
    assert call in output, "the lost call was not reported"


def test_a_timeout_that_nobody_waits_for_is_warned_of(tmp_path):
    code, output = outcome(tmp_path, "unseen_timeout")
    assert code and "never waited for: CollectiveTimeout" in output, output


def test_fork(tmp_path):
    output = assert_succeeds(tmp_path, "fork")
    assert len(re.findall("refused: .*fork", output)) == 2 * 4 * 3, output


@transports
def test_own_messages_pending(tmp_path, transport):
    assert_succeeds(tmp_path, "own_messages_pending", transport=transport)


def small_dev_shm():
    if not can_mount():
        pytest.skip("mount namespaces are not permitted here")
    return with_own_shm(["-ttmpfs", "-osize=64m", "tmpfs"])


@pytest.mark.parametrize("fill", ["small", "full"])
def test_a_64_mb_dev_shm(tmp_path, fill):
    if fill == "full" and find_library().family is Family.OPEN_MPI:
        pytest.skip("Open MPI's own segment is a sparse file there, and it crashes once that cannot grow")
    assert "Warning" not in assert_succeeds(tmp_path, "crowded_shm", fill, prefix=small_dev_shm())


def test_dev_shm_is_full_from_the_start(tmp_path):
    fill = ["sh", "-c", 'fallocate -l 64MiB /dev/shm/filler && exec "$@"', "sh"]
    with launched(tmp_path, "ends_normally", prefix=[*small_dev_shm(), *fill]) as job:
        code = job.finish()
    if find_library().family is Family.OPEN_MPI:
        assert code == 0 and job.output.count("finished") == 2, job.output
    else:
        assert code == 1 and "/dev/shm has 0 bytes free" in job.output, job.output


@pytest.mark.parametrize("scenario", ["more_groups_than_mpi_has_communicators", "groups_are_never_closed"])
def test_closed_and_dropped_groups_give_their_communicators_back(tmp_path, scenario):
    assert_succeeds(tmp_path, scenario, transport="mpi")


def test_ranks_that_are_out_of_step_are_told_so(tmp_path):
    code, output = outcome(tmp_path, "out_of_step")
    assert code != 0 and re.search(r"first: CollectiveTimeout missing=\[\]: .*out of step.*call #2", output), output


def test_queued_messages_share_one_timeout(tmp_path):
    code, output = outcome(tmp_path, "many_messages_for_a_lost_rank")
    assert code != 0 and output.count("first: CollectiveTimeout missing=[1]") == 30, output


@transports
def test_waiting_ranks_yield_their_cores(tmp_path, transport):
    with launched(tmp_path, "waiting_ranks_yield", transport=transport) as job:
        assert job.finish() == 0
    assert job.output.count("spun: False") == 2, job.output


def test_the_late_job_is_warned_about_and_goes_on(late_job):
    assert late_job.finish(timeout=120) == 0
    assert len(re.findall(r"rank 1 did not arrive within 60 s\s+world.barrier\(\)", late_job.output)) == 1, (
        late_job.output
    )
    assert late_job.output.count("finished") == 2
