"""The pytest plugin: the `world` fixture, and switching on lockstep for sessions that use it under a launcher."""

from collections.abc import Iterator

import pytest

import distcomm
from distcomm.launcher import launched_by
from distcomm.testing.lockstep import WORLD, Lockstep, uses_world


@pytest.fixture
def world(request: pytest.FixtureRequest) -> Iterator[distcomm.Group]:
    """A new group of all ranks, closed after the test."""
    with request.node.stash[WORLD] if WORLD in request.node.stash else distcomm.init() as group:
        yield group


@pytest.hookimpl(trylast=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    # The plugin loads wherever distcomm is installed, so it leaves other projects' MPI tests alone.
    if any(map(uses_world, session.items)) and (launcher := launched_by()) and launcher.ranks > 1:
        session.config.pluginmanager.register(Lockstep(session), "distcomm-lockstep")
