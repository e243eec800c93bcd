"""Launches real jobs with this environment's own `mpiexec`, and finds what they leave behind."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def with_own_shm(mount_arguments):
    """A command prefix that mounts another /dev/shm from three arguments, seen by that command alone."""
    script = 'mount "$1" "$2" "$3" /dev/shm && shift 3 && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *mount_arguments]


@functools.cache
def can_mount():
    probe = [*with_own_shm(["-ttmpfs", "-osize=1m", "tmpfs"]), "true"]
    return bool(shutil.which("unshare")) and subprocess.run(probe, capture_output=True).returncode == 0


def _restore_signals():
    """A suite started in the background or under nohup inherits ignored signals, and would pass that on."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Job:
    """`script` on `ranks` ranks, run in `folder`. Leaving the `with` block ends whatever is still running."""

    def __init__(self, script, *arguments, folder, ranks=2, launcher="mpiexec", env=None, prefix=()):
        # The copy's path is on the command line of this job's processes and of no others.
        self._script = shutil.copy(script, folder / "job_under_test.py")
        self._log = folder / "output.txt"
        start = {
            "mpiexec": ["mpiexec", "-n", str(ranks), sys.executable],
            "distcomm": ["distcomm", "run", "-n", str(ranks)],
            "python": [sys.executable],
        }[launcher]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("DISTCOMM_")}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *start, str(self._script), *map(str, arguments)],
                cwd=folder,
                env=inherited | OPEN_MPI_SETTINGS | {"PATH": PATH, "PYTHONUNBUFFERED": "1"} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=_restore_signals,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def processes(self):
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.fsencode(self._script) in (entry / "cmdline").read_bytes():
                    found.append(int(entry.name))
        return found

    def wait_until(self, condition, timeout, what):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"waited {timeout} s for {what}. Output:\n{self.output}"
            time.sleep(0.02)

    def wait_for(self, text, count=1, timeout=60):
        self.wait_until(lambda: self.output.count(text) >= count or self.process.poll() is not None, timeout, text)
        assert self.output.count(text) >= count, self.output

    def interrupt(self):
        """What a terminal does on Ctrl-C."""
        os.killpg(self.process.pid, signal.SIGINT)

    def finish(self, timeout=60):
        """The exit code, once the job has ended by itself and left no process."""
        self.wait_until(lambda: self.process.poll() is not None and not self.processes(), timeout, "the job to end")
        return self.process.returncode
