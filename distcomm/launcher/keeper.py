"""The two small processes between mpiexec and each rank: mpiexec -> stand-in -> keeper -> rank.

mpiexec takes the stand-in for the rank, so it learns that a rank has gone only when distcomm wants it to, and cannot
kill the others while they save. The keeper, in a session of its own, outlives the SIGKILL with which mpiexec ends the
stand-in. It passes signals on to the rank, reports on it to the launching process, and cleans up after it.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

from distcomm.launcher import messages, rank
from distcomm.launcher.messages import Orders, Status
from distcomm.launcher.output import let_output_leave, wait_until_read
from distcomm.launcher.processes import adopt_orphans, die_with_parent, end_descendants
from distcomm.launcher.signals import JOB_CONTROL, PASSED_ON, STOPPING
from distcomm.launcher.variables import Layout, own_rank, rank_variables

_ECHO_SECONDS = 10  # how long a signal may take to come round by way of the launching process


def stand_in(job: str, ranks: str, layout: str, *arguments: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
    daemon = os.getppid()
    adopt_orphans()
    lifeline, held = os.pipe()
    if not (keeper := os.fork()):
        os.close(held)
        os.setsid()
        Keeper(job, lifeline, rank_variables(int(ranks), Layout(**json.loads(layout))), arguments).serve()
        os._exit(0)
    # Open MPI leaves its ranks running, and its session folder in place, when its daemon is killed.
    while not (ended := os.waitpid(keeper, os.WNOHANG))[0]:
        signal.sigtimedwait({signal.SIGCHLD}, 0.5)
        if os.getppid() != daemon:
            with contextlib.suppress(OSError):
                os.write(held, b"!")
    end_descendants()
    if os.getppid() != daemon and (folder := os.environ.get("PMIX_SERVER_TMPDIR", "")).endswith(f".{daemon}"):
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(1 if ended[1] else 0)


def _say_goodbye() -> None:
    """MPICH takes leave of its launcher in an exit handler, and without that the launcher kills the other ranks."""
    if "PMI_FD" in os.environ:
        with contextlib.suppress(OSError):
            os.write(fd := int(os.environ["PMI_FD"]), b"cmd=finalize\n")
            select.select([fd], [], [], 1)  # The launcher answers, and expects the socket to be open for that.


class Keeper:
    """Starts one rank and looks after it."""

    def __init__(self, job: str, lifeline: int, environment: dict[str, str], arguments: tuple[str, ...]) -> None:
        self._job, self._lifeline, self._status = job, lifeline, Status(own_rank())
        self._launcher = messages.connect(job)  # None on another host
        self._door = messages.listen(f"{job}-{self._status.rank}")  # for `errands.deliver`
        self._files: set[str] = set()
        self._signals_seen, self._heard_at = 0, dict[int, float]()
        self._over = self._ran_exit_handlers = False
        adopt_orphans()
        self._line, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._line.setblocking(False)
        self._pid = os.fork()
        if not self._pid:
            os.setpgid(0, 0)
            die_with_parent()
            far_end.set_inheritable(True)
            environment[rank.KEEPER] = f"{os.getpid()}:{far_end.fileno()}:{os.fstat(far_end.fileno()).st_ino}"
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.execve(sys.executable, [sys.executable, rank.__file__, *arguments], environment)
        self._far_end = far_end  # While it is open, the line never reports an end of file.

    def serve(self) -> None:
        caught, wakeup = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup)
        for number in (*PASSED_ON, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        poll = select.poll()
        sockets = filter(None, (self._line, self._door, self._launcher))
        for source in (caught, self._lifeline, *(each.fileno() for each in sockets)):
            poll.register(source, select.POLLIN)

        status, reported = self._status, b""
        while not self._over:
            if reported != messages.encode(status):
                self._report(reported := messages.encode(status))
            if status.exited and not status.code and not status.deserted:
                if status.started_mpi and not self._ran_exit_handlers:
                    _say_goodbye()
                return
            ready = dict(poll.poll())
            if self._lifeline in ready:
                break
            if caught in ready:
                self._note(os.read(caught, 256))
            self._follow_rank()
            if self._launcher and self._launcher.fileno() in ready:
                if not (orders := messages.receive(self._launcher)):
                    break
                self._obey(orders)
            if self._door.fileno() in ready and (courier := messages.accept(self._door)):
                with courier:
                    self._obey(messages.receive(courier) or messages.encode(Orders()))
        self._end()

    def _report(self, status: bytes) -> None:
        with contextlib.suppress(OSError):  # The job is ending, and the lifeline or the socket will say so.
            if self._launcher:
                self._launcher.send(status)
            else:
                wait_until_read(2)  # Behind a backlog, mpiexec might read the line in two pieces.
                os.write(2, messages.marker(self._job) + status + b"\n")

    def _follow_rank(self) -> None:
        status, code = self._status, None
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._pid and not status.exited:
                    code = os.waitstatus_to_exitcode(child[1])
        with contextlib.suppress(BlockingIOError):
            while True:
                event, _, detail = self._line.recv(messages.MAX_BYTES).decode().partition(" ")
                status.started_mpi |= event == "init"
                status.finalizes_mpi |= event in ("finalize", "finished")
                status.finished |= event == "finished"
                self._ran_exit_handlers |= event == "finished"
                status.follows_a_peer |= event == "peer"
                status.waits += (event == "wait") - (event == "resume")
                status.raised |= event == "raise"
                if event in ("exit", "raise"):
                    status.code = int(detail)
                elif event == "file":
                    self._files.add(detail)
        if code is not None:
            status.code, status.finished, status.exited = status.code or code, True, True
            end_descendants()

    def _note(self, numbers: bytes) -> None:
        """A signal that reaches the keeper was sent to every process of the job, as Slurm does, so the rank has it."""
        for number in numbers:
            self._heard_at[number] = time.monotonic()
            self._flag(number)

    def _flag(self, number: int) -> None:
        if number in STOPPING and not self._status.asked_to_stop:
            self._status.asked_to_stop = True
            self._line.send(b"stop")

    def _obey(self, message: bytes) -> None:
        orders = Orders(**json.loads(message))
        self._over |= orders.end
        for number in orders.signals[self._signals_seen :]:
            self._signals_seen += 1
            self._flag(number)
            heard_at = self._heard_at.pop(number, None)
            if self._status.exited or (heard_at is not None and time.monotonic() - heard_at < _ECHO_SECONDS):
                continue
            self._files |= rank.mpi_files(self._pid)  # It may die inside MPI_Init, before it has named them.
            # The rank's children are spared, since a data loader whose workers die raises in the middle of a save.
            with contextlib.suppress(ProcessLookupError):
                (os.killpg if number in JOB_CONTROL else os.kill)(self._pid, number)

    def _end(self) -> None:
        if not self._status.exited:
            self._files |= rank.mpi_files(self._pid)
            os.kill(self._pid, signal.SIGKILL)
        end_descendants()
        self._follow_rank()  # for the files that it named last
        for path in self._files:
            with contextlib.suppress(OSError):  # Another rank's keeper was quicker.
                Path(path).unlink()
        if self._over:
            let_output_leave()
            if "PMI_FD" in os.environ and self._status.started_mpi:
                # This is what MPI_Abort sends. Without it, MPICH's launcher blames a rank that distcomm has killed.
                with contextlib.suppress(OSError):
                    os.write(int(os.environ["PMI_FD"]), b"cmd=abort exitcode=1\n")
