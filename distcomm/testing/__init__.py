"""Testing code that runs on several ranks: the `world` fixture for pytest, and `run`, which needs no launcher."""

from distcomm.testing.spawn import run

__all__ = ["run"]

# Named, not imported, so that `run` works where pytest is not installed.
pytest_plugins = ["distcomm.testing.plugin"]
