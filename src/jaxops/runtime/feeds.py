"""The user's side of a call: names for tensors, values to feed, and results as TensorFlow returns them."""

import collections
import copy
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxops.errors import InvalidArgumentError
from jaxops.executor.hosts import is_split_over_hosts, on_host
from jaxops.graph import Graph, Op, Output
from jaxops.kernels.values import Cell, Resource, Variant
from jaxops.schema import dtypes, tensors
from jaxops.schema.dtypes import DType

# The references that a function counts to its argument, if one other thing holds that.
_ONE_HOLDER = (lambda value: sys.getrefcount(value))(object()) + 1


def element(graph: Graph, given: Any) -> Op | Output:
    """The node or tensor that a name, or an object of this graph, stands for."""
    if isinstance(given, str):
        return graph.tensor(given) if ":" in given else graph.operation(given)
    if not isinstance(given, Op | Output):
        raise InvalidArgumentError(
            f"expected the name of a node or tensor, or an Op or Output, got {given!r}"
        )
    if (given.op if isinstance(given, Output) else given).graph is not graph:
        raise InvalidArgumentError(f"{given.name!r} belongs to another graph")
    return given.output(0) if isinstance(given, Op) and given._is_value else given


def tensor(graph: Graph, given: Any) -> Output:
    """Like `element`, but a node stands for its output 0."""
    found = element(graph, given)
    return graph.tensor(found.name) if isinstance(found, Op) else found


def distinct(graph: Graph, given: Iterable[Any]) -> list[Output]:
    """The tensors to feed."""
    found = [tensor(graph, item) for item in given]
    for output, count in collections.Counter(found).items():
        if count > 1:
            raise InvalidArgumentError(f"{output.name!r} is fed twice")
    return found


def _contiguous(array: np.ndarray) -> np.ndarray:
    """NumPy copies a turned or flipped picture pixel by pixel, which is four times as slow as by channel."""
    if array.ndim < 3 or array.shape[-1] > 4 or array.strides[-2] == array.shape[-1] * array.strides[-1]:
        return array.copy()
    copied = np.empty(array.shape, array.dtype)
    for channel in range(array.shape[-1]):
        copied[..., channel] = array[..., channel]
    return copied


class Feed:
    """What a tensor may be fed."""

    def __init__(self, output: Output) -> None:
        op = output.op
        self.name = output.name
        self.dtype: DType | None = output.dtype if op._spec else None
        self.shape: tensors.PartialShape = (
            op._attrs["shape"] if op.op_type.startswith("Placeholder") else None
        )
        self._rows = self.shape[0] if self.shape else None
        self._accepted: tuple[np.dtype, tuple[int, ...]] | None = None  # the last that passed the checks

    def of_one_process(self) -> "Feed":
        """With several processes, each gives a part of the batch."""
        part = copy.copy(self)
        part.shape = self.shape and (None, *self.shape[1:])
        return part

    def has_all_rows(self, value: Any) -> bool:
        """Whether the graph fixes the first size, and the value has it."""
        return self._rows is not None and np.shape(value)[:1] == (self._rows,)

    def checked(self, value: Any) -> Any:
        """The value as an array of this tensor's type and shape."""
        if type(value) is np.ndarray and not value.flags.c_contiguous and 0 not in value.strides:
            value = _contiguous(value)  # or NumPy keeps its order in every result, for each launch to undo
        if type(value) is np.ndarray and (value.dtype, value.shape) == self._accepted:
            return value
        if isinstance(value, Resource | Variant):
            return value
        if self.dtype in (dtypes.resource, dtypes.variant):
            raise InvalidArgumentError(
                f"{self.name!r} is a {self.dtype} tensor, which cannot be fed an array"
            )
        try:
            array = tensors.to_array(value, self.dtype)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"cannot feed {self.name!r}: {error}") from None
        self.check_shape(array.shape)
        if self.dtype and self.dtype.is_numeric:
            self._accepted = array.dtype, array.shape
        return array

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.shape and not tensors.compatible(self.shape, shape):
            raise InvalidArgumentError(
                f"cannot feed {self.name!r}: expected shape {tensors.format_shape(self.shape)}, "
                f"got {tensors.format_shape(shape)}"
            )


def fetched(value: Any, dtype: DType | None) -> Any:
    """A result as a NumPy array of the caller's own, or a NumPy scalar or bytes for rank 0.

    The value is an item of a list that is about to be dropped. If nothing else holds it, it needs no copy.
    """
    is_array = type(value) is np.ndarray and value.ndim and value.flags.owndata and value.flags.carray
    if is_array and sys.getrefcount(value) <= _ONE_HOLDER:
        return value
    if type(value) is Cell and dtype is not dtypes.resource:
        value = value.value
    if isinstance(value, Resource) and dtype is dtypes.string:
        return tensors.to_array(["localhost", value.name])  # the oldest ops' handles are such pairs
    if isinstance(value, Resource | Variant):
        return value
    return np.array(on_host(value) if is_split_over_hosts(value) else value)[()]
