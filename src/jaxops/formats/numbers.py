"""Numbers in text, as TensorFlow reads them."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np

from jaxops.errors import InvalidArgumentError

_HEXADECIMAL = re.compile(rb"\s*[+-]?0x[\da-f.]+(p[+-]?\d+)?\s*", re.IGNORECASE)
_TAGGED_NAN = re.compile(rb"\s*[+-]?nan\(\w*\)\s*", re.IGNORECASE)


def _number(text: bytes, dtype: np.dtype) -> float:
    """Python's syntax is C's, but for underscores, hexadecimal floats and tagged NaNs."""
    with contextlib.suppress(ValueError, OverflowError):
        if b"_" not in text and dtype.kind == "f":
            if _HEXADECIMAL.fullmatch(text):
                return float.fromhex(text.decode())
            return float(text.partition(b"(")[0] if _TAGGED_NAN.fullmatch(text) else text)
        if b"_" not in text and (dtype.kind == "i" or b"-" not in text):
            return dtype.type(int(text)).item()
    raise InvalidArgumentError(f"{text[:100]!r} is not a valid {dtype}")


def parse_numbers(texts: Sequence[bytes], dtype: np.dtype) -> np.ndarray:
    """A vector of integers or floats. InvalidArgumentError names the first text that is none."""
    with np.errstate(over="ignore"):
        if dtype.kind != "u" and b"_" not in b"".join(texts):
            with contextlib.suppress(ValueError, OverflowError):
                return np.array(list(map(float if dtype.kind == "f" else int, texts)), dtype)
        return np.array([_number(text, dtype) for text in texts], dtype)
