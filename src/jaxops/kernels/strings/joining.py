"""Joining strings and splitting them."""

import itertools
import math
import operator
import re
from collections.abc import Callable

import numpy as np

from jaxops import limits
from jaxops.errors import OutOfRangeError
from jaxops.formats.ragged import coordinates, splits_of
from jaxops.kernels import check, kernel, require
from jaxops.kernels.array.arguments import require_rank, require_same_shape
from jaxops.kernels.strings.elements import STRINGS, one
from jaxops.kernels.traits import ELEMENTWISE
from jaxops.schema.tensors import object_array


@kernel("StringJoin", traits=ELEMENTWISE, host=STRINGS)
def string_join(inputs: list[np.ndarray], *, separator: bytes) -> np.ndarray:
    shape = next((part.shape for part in inputs if part.ndim), ())
    for part in inputs:
        require_same_shape(part.shape or shape, shape, "an input that is not a scalar")
    columns = [part.ravel().tolist() if part.ndim else [part.item()] * math.prod(shape) for part in inputs]
    return object_array(map(separator.join, zip(*columns)), shape) if inputs else object_array([b""], ())


@kernel("ReduceJoin", host=STRINGS)
def reduce_join(
    inputs: np.ndarray, reduction_indices: np.ndarray, *, keep_dims: bool, separator: bytes
) -> np.ndarray:
    rank, axes = inputs.ndim, reduction_indices.ravel().tolist()
    for axis in axes:
        require(-rank <= axis < rank, f"the axis {axis} is not in [{-rank}, {rank})", OutOfRangeError)
    axes = [axis % rank for axis in axes]
    require(len(set(axes)) == len(axes), f"the axes {axes} hold a duplicate")
    kept = [axis for axis in range(rank) if axis not in axes]
    shape = [
        1 if axis in axes else size for axis, size in enumerate(inputs.shape) if keep_dims or axis in kept
    ]
    # The axis named first is joined first, so it varies fastest.
    width = math.prod(inputs.shape[axis] for axis in axes)
    rows = (
        inputs.transpose(*kept, *axes[::-1]).reshape(math.prod(shape), width)
        if axes
        else inputs.reshape(-1, 1)
    )
    return object_array(map(separator.join, rows.tolist()), shape)


@kernel("UnsortedSegmentJoin", host=STRINGS)
def unsorted_segment_join(
    inputs: np.ndarray, segment_ids: np.ndarray, num_segments: np.ndarray, *, separator: bytes
) -> np.ndarray:
    count, rank = one(num_segments, "num_segments"), segment_ids.ndim
    require(count >= 0, f"num_segments = {count} is negative")
    require_rank(segment_ids, "segment_ids", 1)
    require_same_shape(segment_ids.shape, inputs.shape[:rank], "segment_ids")
    check(
        (segment_ids >= 0) & (segment_ids < count),
        "segment_ids{at} = {} is not in [0, {})",
        segment_ids,
        count,
    )
    shape = (count, *inputs.shape[rank:])
    limits.check_tensor_size(shape, 8)
    joined = np.full((count, math.prod(shape[1:])), b"", object)
    for segment, row in zip(segment_ids.flat, inputs.reshape(segment_ids.size, joined.shape[1]).tolist()):
        # No separator follows a start that is empty.
        joined[segment] = object_array(a + separator + b if a else b for a, b in zip(joined[segment], row))
    return joined.reshape(shape)


def _split(
    input: np.ndarray, tokens_of: Callable[[bytes], list[bytes]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    require_rank(input, "input", 1, 1)
    rows = list(map(tokens_of, input.tolist()))
    lengths = list(map(len, rows))
    values = np.fromiter(itertools.chain.from_iterable(rows), object, sum(lengths))
    return coordinates([np.array(lengths, np.int64)]), values, np.array([len(rows), max(lengths, default=0)])


@kernel("StringSplit", host=STRINGS)
def string_split(
    input: np.ndarray, delimiter: np.ndarray, *, skip_empty: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    delimiters = one(delimiter, "delimiter")  # each byte is one
    if not delimiters:
        return _split(input, re.compile(b".", re.DOTALL).findall)
    if skip_empty:
        return _split(input, re.compile(b"[^%s]+" % re.escape(delimiters)).findall)
    split = re.compile(b"[%s]" % re.escape(delimiters)).split
    return _split(input, lambda text: split(text) if text else [])


@kernel("StringSplitV2", host=STRINGS)
def string_split_v2(
    input: np.ndarray, sep: np.ndarray, *, maxsplit: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    separator = one(sep, "sep")
    if maxsplit < 0:
        return _split(input, operator.methodcaller("split", separator or None))

    def tokens_of(text: bytes) -> list[bytes]:
        if maxsplit == 0:
            return [text]
        tokens = text.split(separator or None, maxsplit)
        # Unlike Python, TensorFlow keeps the rest after the last split at whitespace even if it is empty.
        return [*tokens, b""] if not separator and len(tokens) == maxsplit else tokens

    return _split(input, tokens_of)


@kernel("StringNGrams", host=STRINGS)
def string_ngrams(
    data: np.ndarray,
    data_splits: np.ndarray,
    *,
    separator: bytes,
    ngram_widths: tuple[int, ...],
    left_pad: bytes,
    right_pad: bytes,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[np.ndarray, np.ndarray]:
    require(min(ngram_widths, default=1) > 0, f"ngram_widths = {list(ngram_widths)} must be positive")
    tokens, splits = data.ravel().tolist(), data_splits.ravel().tolist()
    in_order = splits == sorted(splits) and splits[:1] in ([], [0]) and splits[-1:] in ([], [len(tokens)])
    require(in_order, f"data_splits must rise from 0 to the number of tokens, {len(tokens)}")
    if not tokens or not splits:
        return object_array([]), np.zeros_like(data_splits)

    def grams(row: list[bytes], width: int) -> list[bytes]:
        padding = width - 1 if pad_width < 0 else min(pad_width, width - 1)
        limits.check_tensor_size([len(row) + 2 * padding, width])
        padded = [left_pad] * padding + row + [right_pad] * padding
        return [separator.join(padded[at : at + width]) for at in range(len(padded) - width + 1)]

    rows = []
    for start, end in itertools.pairwise(splits):
        row = tokens[start:end]
        found = [gram for width in ngram_widths for gram in grams(row, width)]
        if preserve_short_sequences and row and not found:
            require(pad_width >= 0, "preserve_short_sequences with no ngram_widths needs pad_width >= 0")
            found = grams(row, len(row) + 2 * pad_width)
        rows.append(found)
    return object_array(itertools.chain.from_iterable(rows)), splits_of([len(row) for row in rows])
