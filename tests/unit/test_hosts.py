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
        ("b,a,a", 2, [("b", 1), ("a", 1)]),
        ("a,a,a,b", 4, [("a", 3), ("b", 1)]),
        ("a,a,b,b", 8, [("a", 4), ("b", 4)]),
    ],
)
def test_placement(hosts, ranks, expected):
    assert list(place(parse("--hosts", hosts), ranks).items()) == expected


def test_a_hostfile_in_either_mpis_spelling(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# mine\r\na:2  # first\r\n\r\nb  slots=3\r\n")
    assert place(parse("--hostfile", str(tmp_path / "hosts")), 5) == {"a": 2, "b": 3}


@pytest.mark.parametrize(
    ("text", "ranks", "expected"),
    [
        ("a slots = 2 max_slots=4\nb count=1\nc cpu=1", 4, {"a": 2, "b": 1, "c": 1}),
        ("a slots=1 max-slots=2\nb slots=1 max_slots=9", 6, {"a": 2, "b": 4}),
        ("a max_slots=3\nb", 4, {"a": 3, "b": 1}),
        ("head slots=0\n007\tslots=02", 2, {"007": 2}),
        ("a:1 user=me\nb username=you slots=1", 2, {"me@a": 1, "you@b": 1}),
        ("/* a\nb */ c // d\n# caf\xe9", 1, {"c": 1}),
    ],
)
def test_a_hostfiles_options(text, ranks, expected, tmp_path):
    (tmp_path / "hosts").write_text(text, encoding="latin-1")
    assert place(parse("--hostfile", str(tmp_path / "hosts")), ranks) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a:2 binding=user:0,1", "binding= is not supported"),
        ("a:2 ifhn=a-ib", "ifhn= is not supported"),
        ("a port=2222", "~/.ssh/config"),
        ("a slot=2", "slot= is not supported"),
        ("a:2 slots=3", "slots twice"),
        ("a slots=4 max_slots=2", "max_slots is less than slots"),
        ("a slots=1.5", "whole number"),
        ("me@a user=you", "one user"),
        ("a user=-oProxyCommand", "one user"),
        ("^a", "excluded"),
        ("fe80::1", "IPv6"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(line, cause, tmp_path, capsys):
    (tmp_path / "hosts").write_text(f"/* two\nlines */\ngood\n{line}\n")
    with pytest.raises(SystemExit):
        parse("--hostfile", str(tmp_path / "hosts"))
    message = capsys.readouterr().err
    assert f"line 4: bad host {line!r}" in message
    assert cause in message


@pytest.mark.parametrize("entry", ["", "a:0", "a:x", "a:1:2", "-v", "a;b", "a b", "$(a)"])
def test_a_bad_entry_is_refused(entry):
    with pytest.raises(ValueError, match="bad host"):
        place(["good", entry], 1)


def test_no_hosts_hold_no_ranks():
    with pytest.raises(ValueError, match="0 slots"):
        place([], 1)
