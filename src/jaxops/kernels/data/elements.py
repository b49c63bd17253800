"""The items of a dataset. An element is a tuple of tensors, of which scalars may be bare, which is faster."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops import limits
from jaxops.errors import InvalidArgumentError
from jaxops.kernels import Resource, Variant, require
from jaxops.kernels.values import boxed, to_host, unboxed
from jaxops.schema import tensors
from jaxops.schema.dtypes import DType
from jaxops.schema.tensors import PartialShape, format_shape

Element = tuple[Any, ...]
Types = tuple[DType, ...]
Shapes = tuple[PartialShape, ...]

_OBJECTS, _TENSORS = (bytes, Variant, Resource), (np.ndarray, Variant, Resource)


def as_array(part: Any) -> np.ndarray:
    if isinstance(part, _OBJECTS):
        array = np.empty((), object)
        array[()] = part
        return array
    return np.asarray(part)


def as_tensor(part: Any) -> Any:
    """A component as it flows along a graph's edges."""
    return part if isinstance(part, _TENSORS) else as_array(part)


def kept(value: Any) -> Any:
    """An input that will stay as it is, whatever the caller does to its own array."""
    if isinstance(value, list):
        return list(map(kept, value))
    value = to_host(value)
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.copy()
        value.flags.writeable = False
    return value


def size_in_bytes(element: Element) -> int:
    total = 0
    for part in element:
        if isinstance(part, np.ndarray) and part.dtype.kind == "O" and part.size:
            total += part.size * size_in_bytes((part.flat[0],))
        else:
            total += 64 + (len(part) if isinstance(part, bytes) else getattr(part, "nbytes", 0))
    return total


def stacked(parts: Sequence[Any]) -> np.ndarray:
    """Components of one shape as a batch."""
    first = as_array(parts[0])
    limits.check_tensor_size([len(parts), first.size], first.itemsize)
    if first.dtype.kind == "O" and not first.ndim:
        bare = parts if np.ndarray not in set(map(type, parts)) else list(map(unboxed, parts))
        if bare is parts or np.ndarray not in set(map(type, bare)):
            return np.fromiter(bare, object, len(parts))
    else:
        try:
            batch = np.array(parts, first.dtype)
            if batch.shape[1:] == first.shape:
                return batch
        except ValueError:
            pass
    other = next(shape for part in parts if (shape := as_array(part).shape) != first.shape)
    raise InvalidArgumentError(f"cannot batch tensors of shapes {list(first.shape)} and {list(other)}")


def batched(elements: Sequence[Element]) -> Element:
    """`zip(*elements)` would make an iterator for each, which keeps the garbage collector busy."""
    width = len(elements[0]) if elements else 0
    return tuple([stacked([element[at] for element in elements]) for at in range(width)])


def height(element: Element) -> int:
    """The first dimension, which all components must share."""
    heights = {as_array(part).shape[:1] for part in element}
    require(() not in heights, "each component must have at least one dimension")
    require(len(heights) == 1, f"the components differ in their first dimension: {sorted(heights)}")
    return heights.pop()[0]


def scalar(element: Element, kind: type, what: str) -> Any:
    """The Python value of an element that must be one scalar."""
    if len(element) != 1 or (value := as_array(element[0])).ndim or value.dtype != kind:
        raise InvalidArgumentError(f"{what} must be one scalar of type {np.dtype(kind)}")
    return value.item()


def verified(element: Element, types: Types, shapes: Shapes) -> list[Any]:
    """An element as the outputs of an op that declares these types and shapes."""
    require(len(element) == len(types), f"the element has {len(element)} components, expected {len(types)}")
    outputs = list(map(as_tensor, element))
    for at, (array, dtype, shape) in enumerate(zip(map(boxed, outputs), types, shapes)):
        if array.dtype != dtype.numpy or not (shape == array.shape or tensors.compatible(shape, array.shape)):
            raise InvalidArgumentError(
                f"component {at} is {array.dtype} of shape {list(array.shape)}, "
                f"expected {dtype} of shape {format_shape(shape)}"
            )
    return outputs
