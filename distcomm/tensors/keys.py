"""The keys of dicts as text, so that ranks can match and send them without pickles."""

import ast
import math
from typing import Any

import numpy as np


def _plain(key: Any) -> Any:
    """Gives Ellipsis for a key that cannot travel."""
    if isinstance(key, np.generic):
        key = key.item()
    if key is None or isinstance(key, bool):
        return key
    if isinstance(key, tuple):
        items = tuple(map(_plain, key))
        return ... if ... in items else items
    if isinstance(key, str):
        return str.__str__(key)  # This gives an enum's value, not its name.
    if isinstance(key, bytes):
        return bytes(key)
    if isinstance(key, int):
        return int(key)
    return float(key) if isinstance(key, float) and math.isfinite(key) else ...


def key_text(key: Any) -> str:
    """The same text for equal keys on every rank."""
    return repr(_plain(key))


def encode_key(key: Any) -> bytes | None:
    """None if the key cannot travel. native/plan/description.cpp writes ASCII strings and ints alike, on its own."""
    plain = _plain(key)
    if plain is ...:
        return None
    return b"s" + plain.encode(errors="surrogatepass") if isinstance(plain, str) else b"r" + repr(plain).encode()


def decode_key(encoded: bytes) -> Any:
    text = encoded[1:].decode(errors="surrogatepass")
    return text if encoded.startswith(b"s") else ast.literal_eval(text)
