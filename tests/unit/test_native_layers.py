"""The C++ folders are layers, as import-linter makes the Python packages: each includes only from those before it."""

import re
from pathlib import Path

NATIVE = Path(__file__).parents[2] / "distcomm" / "native"
LAYERS = ["loops", "copy", "wire", "exchange", "read", "plan", "gpu", "p2p", "route", "bindings"]
WITHOUT_PYTHON = {"loops", "copy", "wire"}


def includes(pattern):
    """Pairs of a source file and what the pattern finds in one of its includes."""
    files = sorted(NATIVE.glob("*/*"))
    return [(file, found) for file in files for found in re.findall(f"^#include {pattern}", file.read_text(), re.M)]


def test_every_file_is_in_a_layer():
    assert sorted(entry.name for entry in NATIVE.iterdir()) == sorted(LAYERS)


def test_no_layer_includes_a_later_one():
    pairs = includes(r'"([^/"]*)')
    assert len(pairs) > len(LAYERS)
    assert [(file, layer) for file, layer in pairs if LAYERS.index(layer) > LAYERS.index(file.parent.name)] == []


def test_the_layers_that_run_without_the_gil_know_nothing_of_python():
    users = {file.parent.name for file, _ in includes("<(nanobind|numpy|Python)")}
    assert "bindings" in users and not users & WITHOUT_PYTHON
