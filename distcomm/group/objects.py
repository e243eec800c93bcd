"""Python objects as tensors of bytes, for the two calls that pickle."""

import pickle
from typing import Any

import numpy as np


def pickled(value: object) -> Any:
    try:
        return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
    except Exception as error:
        raise TypeError(f"obj is a {type(value).__name__} that cannot be pickled: {error}") from None


def unpickled(data: Any) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        error.add_note("distcomm: an object that arrived cannot be unpickled on this rank")
        raise
