"""Settings, seen through a group of one: where its trace goes and which transport the trace names."""

import json
import os

import numpy as np
import pytest

import distcomm as dc


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("DISTCOMM_")]:
        monkeypatch.delenv(name)


def use(**settings):
    with dc.init(**settings) as group:
        assert group.all_reduce(np.arange(3)).tolist() == [0, 1, 2]


def traced(tmp_path):
    return sorted(path.parent.name for path in tmp_path.glob("*/*.json"))


def test_alone_it_is_a_group_of_one():
    with dc.init() as world:
        assert (world.rank, world.size, list(world.ranks), world.local_rank, world.local_size) == (0, 1, [0], 0, 1)


def test_the_strongest_source_wins(tmp_path, monkeypatch):
    use()
    assert traced(tmp_path) == []
    (tmp_path / "a.toml").write_text('trace = "a"')
    (tmp_path / "b.toml").write_text('trace = "b"')
    monkeypatch.setenv("DISTCOMM_CONFIG", "a.toml")
    use()
    assert traced(tmp_path) == ["a"]
    use(config=tmp_path / "b.toml")
    assert traced(tmp_path) == ["a", "b"]
    monkeypatch.setenv("DISTCOMM_TRACE", "c")
    use(config="b.toml")
    assert traced(tmp_path) == ["a", "b", "c"]
    use(config="b.toml", trace=tmp_path / "D d")
    assert traced(tmp_path) == ["D d", "a", "b", "c"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("TRANSPORT", text) for text in ("MPI", " Shm ", "auto\r")),
        *(("ORDERED", text) for text in ("1", "0", "true", "False", " TRUE ")),
        *(("TIMEOUT", text) for text in ("30", " 2.5 ", "1e3")),
        ("GPU_TRANSPORT", " Host"),
    ],
)
def test_values_as_people_write_them(monkeypatch, name, text):
    use(**{name.lower(): text})
    monkeypatch.setenv(f"DISTCOMM_{name}", text)
    use()


def test_a_file_with_crlf_and_a_byte_order_mark(tmp_path):
    text = '\ufefftrace = "café"\r\n# a comment\r\ntransport = " MPI "\r\nordered = 0\r\ntimeout = 5\r\n'
    (tmp_path / "windows.toml").write_bytes(text.encode())
    use(config="windows.toml")
    (path,) = (tmp_path / "café").iterdir()
    events = json.loads(path.read_text())
    assert "all_reduce" in json.dumps(events)


def from_each_source(tmp_path, monkeypatch, name, value):
    """Yields the keywords of `init` with the setting given as a keyword, in a file, then in the environment."""
    yield {name: value}
    (tmp_path / "settings.toml").write_text(f"{name} = {json.dumps(value)}")
    yield {"config": "settings.toml"}
    monkeypatch.setenv(f"DISTCOMM_{name.upper()}", str(value))
    yield {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("transport", "tcp"),
        ("transport", 1),
        ("gpu_transport", "shm"),
        ("ordered", "maybe"),
        ("ordered", 2),
        *(("timeout", value) for value in (0, -1, "soon", "nan", True, [1])),
    ],
)
def test_a_bad_value_is_named(tmp_path, monkeypatch, name, value):
    for settings in from_each_source(tmp_path, monkeypatch, name, value):
        with pytest.raises(ValueError, match=f"(?i){name}"):
            dc.init(**settings)


@pytest.mark.parametrize(("typo", "real"), [("timout", "timeout"), ("gpu_transprot", "gpu_transport")])
def test_a_misspelt_name_gets_the_nearest_real_one(tmp_path, monkeypatch, typo, real):
    for settings in from_each_source(tmp_path, monkeypatch, typo, 1):
        with pytest.raises(ValueError, match=f"(?i){typo}.*{real}"):
            dc.init(**settings)


@pytest.mark.parametrize("content", [None, b"timeout = ", b"\xff\xfe\x00"], ids=["missing", "not TOML", "not text"])
def test_a_bad_file_is_named(tmp_path, content):
    if content:
        (tmp_path / "broken.toml").write_bytes(content)
    with pytest.raises(ValueError, match=r"broken\.toml"):
        dc.init(config="broken.toml")


@pytest.mark.parametrize(
    ("name", "value"), [("config", 5), ("timeout", 10**400), ("trace", "a\0b")], ids=["config", "timeout", "trace"]
)
def test_a_bad_keyword_that_no_file_can_hold(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        dc.init(**{name: value})


def test_comm_must_be_an_intracommunicator():
    from mpi4py import MPI

    for comm in ("world", MPI.COMM_NULL):
        with pytest.raises((TypeError, ValueError), match="comm"):
            dc.init(comm)


def test_constructing_a_group_points_to_init():
    from mpi4py import MPI

    with pytest.raises(TypeError, match=r"distcomm\.init\(comm\)"):
        dc.Group(MPI.COMM_WORLD)
