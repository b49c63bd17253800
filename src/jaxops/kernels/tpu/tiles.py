"""Cuts tensors and variables into the tiles that cores hold, and joins those again."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops.kernels import Array, Cell, NumPyLike, ReadCell, kernel, namespace, require
from jaxops.kernels.variables.handles import require_dtype
from jaxops.schema.dtypes import DType


def _check(rank: int, tiles: int, counts: Sequence[int], paddings: Sequence[int]) -> None:
    require(len(counts) == rank and min(counts, default=1) > 0, f"{list(counts)} does not tile {rank} axes")
    require(math.prod(counts) == tiles, f"{list(counts)} makes {math.prod(counts)} tiles, not {tiles}")
    require(
        len(paddings) in (0, rank) and min(paddings, default=0) >= 0,
        f"{list(paddings)} is not a padding for each of {rank} axes",
    )


@kernel("XlaSplitND")
def split(
    input: Array, *, N: int, num_splits: Sequence[int], paddings: Sequence[int] = (), xp: NumPyLike
) -> list[Array]:
    """The tiles come in row-major order."""
    _check(input.ndim, N, num_splits, paddings)
    if any(paddings):
        input = xp.pad(input, [(0, padding) for padding in paddings])
    require(
        all(size % count == 0 for size, count in zip(input.shape, num_splits)),
        f"the shape {list(input.shape)} does not divide by {list(num_splits)}",
    )
    tiles = [input]
    for axis, count in enumerate(num_splits):
        tiles = [part for tile in tiles for part in xp.split(tile, count, axis)]
    return tiles


@kernel("XlaConcatND")
def concat(
    inputs: list[Array], *, num_concats: Sequence[int], paddings: Sequence[int] = (), xp: NumPyLike
) -> Array:
    require(
        len({x.shape for x in inputs}) == 1, f"the tiles have the shapes {[list(x.shape) for x in inputs]}"
    )
    _check(inputs[0].ndim, len(inputs), num_concats, paddings)
    for axis, count in reversed(list(enumerate(num_concats))):
        inputs = [xp.concatenate(inputs[at : at + count], axis) for at in range(0, len(inputs), count)]
    sizes = [size - padding for size, padding in zip(inputs[0].shape, paddings)]
    require(min(sizes, default=0) >= 0, f"the paddings {list(paddings)} exceed {list(inputs[0].shape)}")
    return inputs[0][tuple(map(slice, sizes))]


@kernel("ReadVariableXlaSplitND")
def read_split(
    resource: ReadCell, *, T: DType, N: int, num_splits: Sequence[int], paddings: Sequence[int], xp: NumPyLike
) -> list[Array]:
    require_dtype(resource, T)
    return split(resource.value, N=N, num_splits=num_splits, paddings=paddings, xp=xp)


@kernel("AssignVariableXlaConcatND")
def assign_concat(
    resource: Cell,
    inputs: list[Array],
    *,
    T: DType,
    num_concats: Sequence[int],
    paddings: Sequence[int],
    xp: NumPyLike,
) -> None:
    require_dtype(resource, T)
    resource.value = concat(inputs, num_concats=num_concats, paddings=paddings, xp=xp)


def _joined(tiles: list[Array], counts: Sequence[int]) -> Array:
    """With no counts, every core has the whole."""
    return concat(tiles, num_concats=counts, xp=namespace(*tiles)) if counts else tiles[0]


def _cut(whole: Array, number: int, counts: Sequence[int]) -> list[Array]:
    return split(whole, N=number, num_splits=counts, xp=namespace(whole)) if counts else [whole] * number


def _along(axis: int, number: int, rank: int) -> list[int]:
    require(-1 <= axis < rank, f"partition_dim is {axis}, but the rank is {rank}")
    return [] if axis == -1 else [number if other == axis else 1 for other in range(rank)]


class TiledVariable(Cell):
    """One variable whose tiles are variables of their own."""

    def __init__(self, tiles: list[Cell], counts: Sequence[int]) -> None:
        super().__init__(tiles[0].name, tiles[0].dtype, None, _joined([t.value for t in tiles], counts))
        self._tiles, self._counts = tiles, counts

    @property
    def value(self) -> Any:
        return _joined([tile.value for tile in self._tiles], self._counts)

    @value.setter
    def value(self, value: Any) -> None:
        for tile, part in zip(self._tiles, _cut(value, len(self._tiles), self._counts)):
            tile.value = part


@kernel("TPUPartitionedInputV2", light=True)
def partitioned_input(inputs: list[Any], *, partition_dims: Sequence[int], is_packed: bool = False) -> Any:
    if is_packed:
        require(len(inputs) == 1, f"a packed input is one tensor, not {len(inputs)}")
        inputs = inputs * math.prod(partition_dims)
    if isinstance(inputs[0], Cell):
        return TiledVariable(inputs, partition_dims) if len(inputs) > 1 else inputs[0]
    return _joined(inputs, partition_dims)


@kernel("TPUPartitionedInput", light=True)
def partitioned_input_v1(inputs: list[Any], *, partition_dim: int) -> Any:
    rank = np.ndim(inputs[0].value if isinstance(inputs[0], Cell) else inputs[0])
    return partitioned_input(inputs, partition_dims=_along(partition_dim, len(inputs), rank))


@kernel("TPUPartitionedOutputV2")
def partitioned_output(inputs: Array, *, num_splits: int, partition_dims: Sequence[int]) -> list[Array]:
    return _cut(inputs, num_splits, partition_dims)


@kernel("TPUPartitionedOutput")
def partitioned_output_v1(inputs: Array, *, num_splits: int, partition_dim: int) -> list[Array]:
    return _cut(inputs, num_splits, _along(partition_dim, num_splits, inputs.ndim))
