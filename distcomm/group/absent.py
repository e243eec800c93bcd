"""What a worker process gets from `init`, as when a spawned data loader imports the rank's script again."""

from typing import Any, NoReturn

from distcomm.errors import DistcommError


class Absent:
    """Stands in for every part of a group that would communicate."""

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise DistcommError(
            "this process is a worker that a rank has forked or spawned; only the rank itself may communicate. "
            'Put the script\'s calls under `if __name__ == "__main__":`'
        )

    def __getattr__(self, name: str) -> NoReturn:
        self()
