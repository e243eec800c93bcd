"""Python objects as tensors of bytes, for the two calls that pickle."""

import pickle
import struct
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from distcomm.errors import raised_by_handler

_LENGTH = struct.Struct("q")


def pickled(value: object) -> Any:
    try:
        return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
    except Exception as error:
        if isinstance(error, MemoryError) or raised_by_handler(error):
            raise
        raise TypeError(f"obj is a {type(value).__name__} that cannot be pickled: {error}") from None


def unpickled(data: Any) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        error.add_note("distcomm: an object that arrived cannot be unpickled on this rank")
        raise


def pickled_with_length(value: object) -> list[Any]:
    """The length goes as bytes too, since each dtype takes a round of its own."""
    data = pickled(value)
    return [data, np.frombuffer(_LENGTH.pack(len(data)), np.uint8)]


def each_unpickled(gathered: list[Any]) -> list[Any]:
    data, lengths = gathered
    bounds = accumulate((length for (length,) in _LENGTH.iter_unpack(lengths)), initial=0)
    return [unpickled(data[start:end]) for start, end in pairwise(bounds)]
