"""Where `--hosts` and `--hostfile` put the ranks."""

import argparse

import pytest

from distcomm.launcher.hosts import add_host_arguments, place


def parse(*words):
    parser = argparse.ArgumentParser()
    add_host_arguments(parser)
    return parser.parse_args(words).hosts


@pytest.mark.parametrize(
    ("hosts", "ranks", "expected"),
    [
        ("a:2,b:2", 4, [("a", 2), ("b", 2)]),
        ("a:2, b:2, c:2", 3, [("a", 2), ("b", 1)]),
        ("a,b,c", 7, [("a", 3), ("b", 2), ("c", 2)]),
        ("a,b,c", 2, [("a", 1), ("b", 1)]),
        ("a,me@b.example:1", 4, [("a", 3), ("me@b.example", 1)]),
        ("a:1,b:1,a:1", 3, [("a", 2), ("b", 1)]),
    ],
)
def test_placement(hosts, ranks, expected):
    assert list(place(parse("--hosts", hosts), ranks).items()) == expected


def test_a_hostfile_in_either_mpis_spelling(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# mine\r\na:2  # first\r\n\r\nb  slots=3\r\n")
    assert place(parse("--hostfile", str(tmp_path / "hosts")), 5) == {"a": 2, "b": 3}


@pytest.mark.parametrize("entry", ["", "a:0", "a:x", "a:1:2", "-v", "a;b", "a b", "$(a)"])
def test_a_bad_entry_is_refused(entry):
    with pytest.raises(ValueError, match="bad host"):
        place(["good", entry], 1)


def test_no_hosts_hold_no_ranks():
    with pytest.raises(ValueError, match="0 slots"):
        place([], 1)
