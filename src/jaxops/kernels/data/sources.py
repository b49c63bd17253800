"""Datasets made of tensors, or of what a function gives."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxops.errors import OpError, OutOfRangeError, UnimplementedError
from jaxops.kernels import require
from jaxops.kernels.array.arguments import require_rank
from jaxops.kernels.data.dataset import INFINITE, Cursor, Dataset, dataset
from jaxops.kernels.data.elements import Element, Shapes, Types, as_array, height, verified
from jaxops.kernels.data.functions import Function
from jaxops.schema import tensors


class Indexed(Dataset):
    """A dataset with a `get` for each index under its `size`."""

    size: int

    def start(self) -> Cursor:
        return Cursor(dataset=self, index=0)

    def step(self, at: Cursor) -> Element | None:
        if at.index >= self.size:
            return None
        at.index += 1
        return self.get(at.index - 1)

    def cardinality(self) -> int:
        return self.size


class Range(Indexed):
    first: int
    stride: int
    dtype: np.dtype
    endless: bool

    def cardinality(self) -> int:
        return INFINITE if self.endless else self.size

    def get(self, index: int) -> Element:
        value = np.int64(self.first + index * self.stride)
        return (value if self.dtype == np.int64 else value.astype(self.dtype),)


@dataset("RangeDataset")
def range_dataset(start: int, stop: int, step: int, *, output_types: Types) -> Dataset:
    require(step, "step must not be 0")
    require(output_types[0].is_numeric, f"a range cannot be of type {output_types[0]}")
    endless = stop == (2**63 - 1 if step > 0 else -(2**63))  # this is how a counter is made
    return Range(max(0, -((start - stop) // step)), start, step, output_types[0].numpy, endless)


class Listed(Indexed):
    elements: Sequence[Element]

    def get(self, index: int) -> Element:
        return self.elements[index]

    def extend(self, at: Cursor, elements: list[Element], size: int) -> None:
        found = self.elements[at.index : at.index + size - len(elements)]
        elements += found
        at.index += len(found)


@dataset("TensorDataset")
def from_tensors(components: list[np.ndarray], *, Toutput_types: Types, output_shapes: Shapes) -> Dataset:
    return Listed(1, [tuple(verified(tuple(components), Toutput_types, output_shapes))])


@dataset("ListDataset", "WindowOp")
def from_list(tensors: list[np.ndarray], *, output_types: Types, output_shapes: Shapes) -> Dataset:
    rows = [tuple(tensors[at : at + len(output_types)]) for at in range(0, len(tensors), len(output_types))]
    return Listed(len(rows), [tuple(verified(row, output_types, output_shapes)) for row in rows])


class Slices(Indexed):
    components: list[np.ndarray]

    def get(self, index: int) -> Element:
        return tuple([component[index] for component in self.components])


@dataset("TensorSliceDataset", ignores=["is_files"])  # it only feeds TensorFlow's usage counters
def from_slices(components: list[np.ndarray], *, output_shapes: Shapes) -> Dataset:
    size, arrays = height(tuple(components)), list(map(as_array, components))
    for array, shape in zip(arrays, output_shapes):
        fits = tensors.compatible(shape, array.shape[1:])
        require(fits, f"slices of shape {list(array.shape[1:])} are not {tensors.format_shape(shape)}")
    return Slices(size, arrays)


class SparseSlices(Indexed):
    rows: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    shape: np.ndarray

    def get(self, index: int) -> Element:
        span = slice(*self.rows.searchsorted([index, index + 1]))
        return self.indices[span], self.values[span], self.shape


@dataset("SparseTensorSliceDataset")
def from_sparse(indices: np.ndarray, values: np.ndarray, dense_shape: np.ndarray) -> Dataset:
    require_rank(indices, "indices", 2, 2)
    require_rank(values, "values", 1, 1)
    require_rank(dense_shape, "dense_shape", 1, 1)
    fits = indices.shape == (len(values), len(dense_shape)) and len(dense_shape) and dense_shape.min() >= 0
    require(fits, f"indices of shape {list(indices.shape)} do not fit the values and dense_shape")
    rows = np.ascontiguousarray(indices[:, 0])
    require((np.diff(rows) >= 0).all(), "the indices must be ordered by row", UnimplementedError)
    return SparseSlices(int(dense_shape[0]), rows, indices[:, 1:], values, dense_shape[1:])


def _quietly(function: Function, state: Element) -> None:
    with contextlib.suppress(OpError):
        function(*state)


class Generated(Dataset):
    init: Function
    advance: Function
    finalize: Function
    has_effects = True

    def start(self) -> Cursor:
        return Cursor(dataset=self, state=None, ended=False)

    def step(self, at: Cursor) -> Element | None:
        if at.ended:
            return None
        if at.state is None:
            at.state = self.init()
            at.live = weakref.finalize(at, _quietly, self.finalize, at.state)
            at.live.atexit = False
        try:
            return self.advance(*at.state)
        except OutOfRangeError:
            at.ended = True
        at.live.detach()
        self.finalize(*at.state)
        return None

    def pause(self, at: Cursor) -> None:
        raise UnimplementedError("the position of a generator cannot be saved")


@dataset("GeneratorDataset")
def generated(
    init_func_other_args: list[Any],
    next_func_other_args: list[Any],
    finalize_func_other_args: list[Any],
    *,
    init_func: Callable[..., Any],
    next_func: Callable[..., Any],
    finalize_func: Callable[..., Any],
) -> Dataset:
    if hasattr(next_func, "input_dtypes") and hasattr(init_func, "output_dtypes"):
        # tf.distribute passes a capture more than the function takes, which TensorFlow ignores.
        next_func_other_args = next_func_other_args[
            : len(next_func.input_dtypes) - len(init_func.output_dtypes)
        ]
    return Generated(
        Function(init_func, init_func_other_args),
        Function(next_func, next_func_other_args),
        Function(finalize_func, finalize_func_other_args),
    )
