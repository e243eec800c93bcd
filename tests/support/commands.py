"""Runs a command line as a user would type it, with none of the variables that would help MPI along."""

import os
import subprocess
from pathlib import Path

from support.jobs import PATH

REPOSITORY = Path(__file__).parents[2]


def run_command(*words, folder=None, env=None, timeout=120, stdin=""):
    """The finished process. Its `stdout` holds both output streams."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("DISTCOMM_", "OMP_"))}
    # timeout(1) sends SIGTERM, which lets a launcher end its ranks; subprocess's own timeout would not.
    return subprocess.run(
        ["timeout", str(timeout), *map(str, words)],
        cwd=folder,
        env=inherited | {"PATH": PATH, "NO_COLOR": "1"} | (env or {}),
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(*words, exit_code=0, **options):
    process = run_command(*words, **options)
    assert process.returncode == exit_code, process.stdout
    return process.stdout


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path
