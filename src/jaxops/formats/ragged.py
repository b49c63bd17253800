"""Rows of unequal length, held as flat values and the length of each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops import limits
from jaxops.schema import tensors


def splits_of(lengths: Any) -> np.ndarray:
    """Where each row starts, then where the last ends."""
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.asarray(lengths).cumsum(dtype=np.int64, out=splits[1:])
    return splits


def positions(lengths: np.ndarray) -> np.ndarray:
    """Each value's position within its row."""
    splits = splits_of(lengths)
    return np.arange(splits[-1]) - splits[:-1].repeat(lengths)


def coordinates(nested_lengths: Sequence[np.ndarray]) -> np.ndarray:
    """Each value's index vector, given the row lengths of each level from the outermost."""
    found = np.arange(len(nested_lengths[0]))[:, None]
    for lengths in nested_lengths:
        rows = np.empty((len(found), found.shape[1] + 1), np.int64)
        rows[:, :-1], rows[:, -1] = found, lengths - lengths.cumsum()
        found = rows.repeat(lengths, 0)
        found[:, -1] += np.arange(len(found))
    return found


def padded(values: np.ndarray, lengths: np.ndarray, filler: np.ndarray | None = None) -> np.ndarray:
    """The rows, filled up to the length of the longest with `filler`, or with zeros."""
    shape = (len(lengths), int(lengths.max(initial=0)), *values.shape[1:])
    limits.check_tensor_size(shape, values.dtype.itemsize)
    result = tensors.zeros(shape, values.dtype) if filler is None else np.full(shape, filler, values.dtype)
    result[np.arange(shape[1]) < lengths[:, None]] = values
    return result
