"""Running a job from start to end. keeper.py describes the processes that it is made of."""

import contextlib
import json
import math
import os
import secrets
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict

from distcomm.errors import print_error
from distcomm.launcher import messages, signals
from distcomm.launcher.errands import read_survey
from distcomm.launcher.hosts import place
from distcomm.launcher.keepers import Keepers
from distcomm.launcher.mpiexec import HOST_LISTS, Mpiexec
from distcomm.launcher.relay import relay
from distcomm.launcher.variables import Layout, free_port
from distcomm.launcher.verdict import GRACE_SECONDS, Verdict, shell_code

_TICK_SECONDS = 0.02
_GATHER_SECONDS = 0.25  # One request can arrive twice: timeout(1) signals its child, and then its process group.


def launch(
    arguments: Sequence[str],
    ranks: int,
    *,
    hosts: list[str] | None = None,
    tag_output: bool = False,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    pass_signals: bool = False,
) -> int:
    """Run `python ARGUMENTS` (a script, or `-m` and a module, then its arguments) on `ranks` ranks.

    Returns the job's exit code. `hosts` holds entries such as "node1:4"; `env` adds variables on every rank.
    With `pass_signals`, which needs the main thread, this process's signals go to the ranks.
    The job is ended before any exception leaves, be it KeyboardInterrupt or subprocess.TimeoutExpired.
    """
    if ranks < 1:
        raise ValueError(f"a job needs at least 1 rank, not {ranks}")
    expiry = time.monotonic() + (math.inf if timeout is None else timeout)
    mpiexec = Mpiexec(ranks, {} if hosts is None else place(hosts, ranks), env or {})
    layout: Layout | None = Layout(socket.gethostname(), free_port(), [])
    if hosts or any(name.startswith(HOST_LISTS) for name in os.environ):
        with mpiexec.running(["errands", "survey"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as survey:
            output = survey.communicate(timeout=timeout)[0].decode(errors="replace")
        layout = read_survey(output, ranks)
    if layout is None:
        print_error(f"{output}distcomm: mpiexec could not start a process for every rank")
        return shell_code(survey.returncode) or 1

    name, caught = secrets.token_hex(8), list[int]()
    words = ["keeper", "stand_in", name, str(ranks), json.dumps(asdict(layout)), *arguments]
    with contextlib.ExitStack() as stack:
        if pass_signals:
            stack.enter_context(signals.catching(caught.append))
        keepers = Keepers(name, mpiexec, stack)
        stdin = subprocess.DEVNULL if _in_background() else None
        process = stack.enter_context(
            mpiexec.running(words, tag_output=tag_output, stdin=stdin, stderr=subprocess.PIPE)
        )
        job = _Job(process, name, keepers, Verdict(ranks), caught)
        try:
            if not job.watch(expiry):
                raise subprocess.TimeoutExpired(process.args, timeout or 0)
        except BaseException as error:
            job.pass_on(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)
            job.watch(time.monotonic() + GRACE_SECONDS)
            job.end(patient=False)
            raise
        return job.end(patient=True)


class _Job:
    """A job whose mpiexec has started. Signal handlers append to `caught`."""

    def __init__(
        self, mpiexec: subprocess.Popen[bytes], name: str, keepers: Keepers, verdict: Verdict, caught: list[int]
    ) -> None:
        self._mpiexec, self._keepers, self._verdict, self._caught = mpiexec, keepers, verdict, caught
        self._gathered_by, self._held_up_at = math.inf, -math.inf
        self._done = threading.Event()
        assert mpiexec.stderr
        source = mpiexec.stderr.fileno(), messages.marker(name)
        self._relay = threading.Thread(target=relay, args=(*source, keepers.relayed, self._done), daemon=True)
        self._relay.start()

    def pass_on(self, number: int) -> None:
        self._verdict.note_signal(number, time.monotonic())
        if not self._verdict.insisted:
            self._keepers.pass_on(number)

    def watch(self, expiry: float) -> bool:
        """Wait until the job is over or must be ended. False if `expiry` comes first."""
        while self._mpiexec.poll() is None:
            now = time.monotonic()
            if now >= self._verdict.deadline() and not self._caught and not self._reader_is_slow():
                break
            if self._keepers.lost_one:  # mpiexec is ending the job, and knows its exit code.
                self._wait_until(lambda: self._mpiexec.poll() is not None)
                break
            if now >= expiry:
                return False
            self._tick()
        return True

    def end(self, patient: bool) -> int:
        """End what is left of the job, and return its exit code. If `patient`, a slow reader gets all the output."""
        if self._verdict.code() is not None or not self._verdict.all_exited:
            self._keepers.end()  # After a success they go by themselves.
        # Open MPI's launcher waits on for a host that it cannot reach, and can hang while it ends a rank.
        deadline = time.monotonic() + GRACE_SECONDS
        while self._mpiexec.poll() is None and ((patient and self._reader_is_slow()) or time.monotonic() < deadline):
            self._tick()
        own_code = self._mpiexec.poll()
        self._mpiexec.kill()
        self._done.set()
        self._wait_until(lambda: not self._keepers.any_connected)  # They are cleaning up.
        self._relay.join(None if patient and not self._verdict.interrupted else GRACE_SECONDS)
        self._tick(0)
        if explanation := self._verdict.explanation():
            print_error(f"distcomm: the job failed, because {explanation}")
        if (code := self._verdict.code()) is not None:
            return code
        return int(not self._verdict.all_exited) if own_code is None else shell_code(own_code)

    def _reader_is_slow(self) -> bool:
        """Whether the ranks or mpiexec may only be waiting for the reader of their output, such as a pager."""
        if len(select.select([], [1, 2], [], 0)[1]) < 2:
            self._held_up_at = time.monotonic()
        return time.monotonic() < self._held_up_at + GRACE_SECONDS and not self._verdict.interrupted

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        while not condition() and time.monotonic() < deadline:
            self._tick()

    def _tick(self, seconds: float = _TICK_SECONDS) -> None:
        if self._caught:
            self._gathered_by = min(self._gathered_by, time.monotonic() + _GATHER_SECONDS)
        if time.monotonic() >= self._gathered_by:
            self._gathered_by = math.inf
            numbers = self._caught[:]
            del self._caught[: len(numbers)]
            for number in dict.fromkeys(numbers):
                self.pass_on(number)
            if signal.SIGTSTP in numbers and signal.SIGCONT not in numbers:
                self._keepers.send_now()
                signals.suspend()
        if statuses := self._keepers.exchange(seconds):
            self._verdict.note_statuses(statuses, time.monotonic())


def _in_background() -> bool:
    """Whether standard input is a terminal that is some other job's to read, as after `distcomm run ... &`."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False
