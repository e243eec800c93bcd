"""A group's settings, from keywords, the environment and a TOML file."""

import difflib
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

_PREFIX = "DISTCOMM_"


@dataclass(frozen=True)
class Settings:
    transport: str = "auto"
    gpu_transport: str = "auto"
    timeout: float = 1800.0
    ordered: bool = True
    trace: str | None = None


# These decide who sends what, so all ranks must have the same.
SHARED = ("transport", "gpu_transport", "ordered")


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(f"it must be one of {', '.join(choices)}")
        return word

    return parse


def _flag(value: Any) -> bool:
    return _one_of("true", "false", "1", "0", "yes", "no", "on", "off")(value) in ("true", "1", "yes", "on")


def _seconds(value: Any) -> float:
    try:
        seconds = float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else 0.0
    except (ValueError, OverflowError):
        seconds = 0.0
    if not seconds > 0:
        raise ValueError("it must be a positive number of seconds")
    return seconds


def _folder(value: Any) -> str | None:
    if not isinstance(value, str | os.PathLike | None) or "\0" in str(value):
        raise ValueError("it must be the path of a folder")
    text = "" if value is None else os.fsdecode(value).strip()
    return os.path.abspath(os.path.expanduser(text)) if text else None


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "transport": _one_of("auto", "shm", "mpi"),
    "gpu_transport": _one_of("auto", "nccl", "ipc", "mpi", "host"),
    "timeout": _seconds,
    "ordered": _flag,
    "trace": _folder,
}


def _parse(values: Mapping[str, Any], spell: Callable[[str], str], origin: str) -> dict[str, Any]:
    parsed = {}
    for name, value in values.items():
        if name not in _PARSERS:
            nearest = difflib.get_close_matches(name.lower(), _PARSERS, n=1, cutoff=0)[0]
            raise ValueError(f"unknown setting {spell(name)} {origin}; the nearest is {spell(nearest)}")
        try:
            parsed[name] = _PARSERS[name](value)
        except ValueError as error:
            raise ValueError(f"bad setting {spell(name)}={value!r} {origin}: {name}: {error}") from None
    return parsed


def _read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the config file {os.fspath(path)!r} as TOML in UTF-8: {error}") from None


def load_settings(config: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> Settings:
    if not isinstance(config, str | os.PathLike | None):
        raise TypeError(f"config must be the path of a TOML file, not {config!r}")
    environment = {
        name.removeprefix(_PREFIX).lower(): value
        for name, value in os.environ.items()
        if name.startswith(_PREFIX) and value.strip()  # shells unset a variable by emptying it
    }
    named = environment.pop("config", "").strip()
    path = named if config is None else config
    values = _parse(_read_file(path), str, f"in {os.fspath(path)!r}") if path else {}
    values |= _parse(environment, lambda name: _PREFIX + name.upper(), "in the environment")
    values |= _parse(keywords, str, "among the keywords")
    return Settings(**values)
