"""A launcher of one MPI with the library of another. OTHER_MPI_VENV names an environment with the other MPI."""

import os
import sys
from pathlib import Path

import pytest
from support.commands import output_of, run_command, write
from support.jobs import OPEN_MPI_SETTINGS

PRINT_SIZE = "import distcomm; print('size ' + str(distcomm.init().size))"


@pytest.fixture
def other_mpiexec():
    if not os.environ.get("OTHER_MPI_VENV"):
        pytest.skip("set OTHER_MPI_VENV to a virtual environment that has the other of MPICH and Open MPI")
    return Path(os.environ["OTHER_MPI_VENV"]).resolve() / "bin" / "mpiexec"


def test_the_other_mpis_launcher_is_refused(other_mpiexec):
    process = run_command(other_mpiexec, "-n", 2, sys.executable, "-c", PRINT_SIZE, env=OPEN_MPI_SETTINGS)
    assert process.returncode == 1, process.stdout
    assert "DistcommError: wrong launcher" in process.stdout
    assert "`distcomm run -n 2 ...`" in process.stdout
    assert "size 1" not in process.stdout


def test_run_passes_over_the_other_mpiexec_on_path_even_inside_its_job(other_mpiexec, tmp_path):
    script = write(tmp_path / "size.py", PRINT_SIZE)
    env = OPEN_MPI_SETTINGS | {"PATH": f"{other_mpiexec.parent}:{os.defpath}"}
    output = output_of(other_mpiexec, "-n", 1, sys.executable, "-m", "distcomm", "run", "-n", 2, script, env=env)
    assert output.count("size 2") == 2


def test_doctor_warns_of_the_other_mpiexec_on_path(other_mpiexec):
    env = {"PATH": f"{other_mpiexec.parent}:{os.defpath}"}
    output = output_of(sys.executable, "-m", "distcomm", "doctor", "-n", 1, env=env)
    assert f"{other_mpiexec.with_name('mpirun')} belongs to" in output


def test_doctor_reports_the_other_mpis_launcher(other_mpiexec):
    process = run_command(other_mpiexec, "-n", 2, sys.executable, "-m", "distcomm", "doctor", env=OPEN_MPI_SETTINGS)
    assert process.returncode != 0, process.stdout
    assert "remedy: wrong launcher" in process.stdout


def test_srun_tasks_that_cannot_find_each_other_are_refused():
    output = output_of("python", "-c", PRINT_SIZE, env={"SLURM_STEP_NUM_TASKS": "4"}, exit_code=1)
    assert "wrong launcher: Slurm's srun" in output
    assert "srun --mpi=pmi" in output


def test_a_script_run_by_hand_in_a_slurm_shell_is_a_group_of_one():
    env = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}
    assert "size 1" in output_of("python", "-c", PRINT_SIZE, env=env)
