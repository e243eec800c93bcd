"""Each example compares itself with one process, and raises if they differ."""

import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("name", ["tensor_parallel_mlp", "mixture_of_experts", "contrastive_loss", "jax_data_parallel"])
def test_example(world, name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    assert (f"on {world.size} ranks match one process" in capsys.readouterr().out) == (world.rank == 0)
