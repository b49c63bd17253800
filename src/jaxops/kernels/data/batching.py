"""Datasets that join elements into batches, and split them again."""

import contextlib
import itertools
from typing import Any

import numpy as np

from jaxops import limits
from jaxops.errors import DataLossError, InvalidArgumentError, OpError
from jaxops.kernels import require
from jaxops.kernels.array.arguments import require_rank
from jaxops.kernels.data.dataset import (
    INFINITE,
    UNKNOWN,
    Cursor,
    Dataset,
    Transformed,
    dataset,
    pull,
    pull_until,
    require_parallelism,
)
from jaxops.kernels.data.elements import Element, as_array, batched, height
from jaxops.kernels.data.prefetching import Prefetch
from jaxops.schema import dtypes, tensors


@dataset("BatchDataset", "BatchDatasetV2")
class Batch(Transformed):
    batch_size: int
    drop_remainder: bool = False

    def __post_init__(self) -> None:
        require(self.batch_size > 0, f"batch_size = {self.batch_size} is not positive")

    @property
    def fused(self) -> bool:
        """Whether it is one op with a map. An error then takes the place of the whole batch."""
        is_one_op = not hasattr(self.input_dataset, "recipe")
        maps = "MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2"
        return is_one_op or (type(self) is Batch and self.fuses_with(*maps))

    def join(self, elements: list[Element]) -> Element:
        return batched(elements)

    def step(self, at: Cursor) -> Element | None:
        elements: list[Element] = []
        try:
            pull_until(at, elements, self.batch_size)
        except OpError:
            for _ in range(self.batch_size - len(elements) - 1 if self.fused else 0):
                with contextlib.suppress(OpError):
                    if pull(at) is None:
                        break
            raise
        if not elements or (self.drop_remainder and len(elements) < self.batch_size):
            return None
        return self.join(elements)

    def cardinality(self) -> int:
        size = self.input_dataset.cardinality()
        return (
            size
            if size < 0
            else (size + (self.batch_size - 1) * (not self.drop_remainder)) // self.batch_size
        )

    def get(self, index: int) -> Element:
        stop = min((index + 1) * self.batch_size, self.input_dataset.cardinality())
        return self.join([self.input_dataset.get(at) for at in range(index * self.batch_size, stop)])


@dataset("ParallelBatchDataset", ignores=["deterministic"])  # it always is
def parallel_batch(
    input_dataset: Dataset, batch_size: int, num_parallel_calls: int, drop_remainder: bool
) -> Dataset:
    require_parallelism(num_parallel_calls)
    return Prefetch(Batch(input_dataset, batch_size, drop_remainder), num_parallel_calls)


def _bounds(arrays: list[np.ndarray], shape: list[int]) -> list[int]:
    """The shape that holds all of these, which is `shape` wherever that is not -1."""
    found = {array.shape for array in arrays}
    for own in found:
        if len(own) != len(shape):
            raise InvalidArgumentError(f"an element of shape {list(own)} is not of the rank of {shape}")
    bounds = [max(dims) for dims in zip(shape, *found)]
    if any(0 <= wanted < bound for wanted, bound in zip(shape, bounds)):
        own = next(own for own in found if any(0 <= wanted < dim for wanted, dim in zip(shape, own)))
        raise DataLossError(f"an element of shape {list(own)} is larger than {shape}")
    return bounds


class PaddedBatch(Batch):
    layouts: tuple[tuple[list[int], np.ndarray], ...] = ()

    def join(self, elements: list[Element]) -> Element:
        batches = []
        for parts, (shape, filler) in zip(zip(*elements), self.layouts, strict=True):
            arrays = list(map(as_array, parts))
            dims = [len(arrays), *_bounds(arrays, shape)]
            limits.check_tensor_size(dims, filler.itemsize)
            batches.append(np.full(dims, filler, filler.dtype))
            if len(dims) == 2:
                lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
                batches[-1][np.arange(dims[1]) < lengths[:, None]] = np.concatenate(arrays)
                continue
            for row, array in enumerate(arrays):
                batches[-1][(slice(row, row + 1), *map(slice, array.shape))] = array
        return tuple(batches)


@dataset("PaddedBatchDataset", "PaddedBatchDatasetV2")
def padded_batch(
    input_dataset: Dataset,
    batch_size: int,
    padded_shapes: list[np.ndarray],
    padding_values: list[np.ndarray],
    drop_remainder: bool = False,
) -> Dataset:
    fillers = list(map(as_array, padding_values))
    counts = {len(padded_shapes), len(fillers), len(input_dataset.types or fillers)}
    require(len(counts) == 1, "there must be a padded shape and a padding value for each component")
    for shape, filler, dtype in itertools.zip_longest(padded_shapes, fillers, input_dataset.types or ()):
        require_rank(shape, "a padded shape", 1, 1)
        require_rank(filler, "a padding value", 0, 0)
        require(dtype is None or dtype.numpy == filler.dtype, f"a padding value is not of type {dtype}")
    layouts = tuple((shape.tolist(), filler) for shape, filler in zip(padded_shapes, fillers))
    return PaddedBatch(input_dataset, batch_size, drop_remainder, layouts)


class SparseBatch(Batch):
    row_shape: tuple[int, ...] = ()

    def join(self, elements: list[Element]) -> Element:
        from jaxops.kernels.sparse.storing import serialize

        arrays = [as_array(element[0]) for element in elements]
        shape = np.array([len(arrays), *_bounds(arrays, list(self.row_shape))], np.int64)
        places = [np.argwhere(np.ones((1, *array.shape), bool)) for array in arrays]
        for row, place in enumerate(places):
            place[:, 0] = row
        values = np.concatenate([array.ravel() for array in arrays])
        (dtype,) = self.input_dataset.types or [tensors.default_dtype(values)]
        return (serialize(np.concatenate(places), values, shape, T=dtype, out_type=dtypes.variant),)


@dataset("DenseToSparseBatchDataset", "ExperimentalDenseToSparseBatchDataset")
def sparse_batch(input_dataset: Dataset, batch_size: int, row_shape: np.ndarray) -> Dataset:
    require_rank(row_shape, "row_shape", 1, 1)
    require(len(input_dataset.types or [None]) == 1, "the elements must have one component")
    require((row_shape >= -1).all(), f"row_shape = {row_shape.tolist()} has a dimension under -1")
    return SparseBatch(input_dataset, batch_size, False, tuple(row_shape.tolist()))


@dataset("UnbatchDataset", "ExperimentalUnbatchDataset")
class Unbatch(Transformed):
    def state(self) -> dict[str, Any]:
        return {"batch": (), "row": 0, "rows": 0}

    def step(self, at: Cursor) -> Element | None:
        while at.row == at.rows:
            if (batch := pull(at)) is None:
                return None
            at.rows, at.row, at.batch = height(batch), 0, batch
        at.row += 1
        return tuple([part[at.row - 1] for part in at.batch])

    def cardinality(self) -> int:
        size = self.input_dataset.cardinality()
        rows = next((shape[0] for shape in self.input_dataset.shapes or () if shape and shape[0]), None)
        return size if size < 0 else size * rows if rows else UNKNOWN

    def get(self, index: int) -> Element:
        batch, row = divmod(index, self.cardinality() // self.input_dataset.cardinality())
        return tuple(part[row] for part in self.input_dataset.get(batch))


@dataset(
    "RebatchDataset", "ExperimentalRebatchDataset", ignores=["use_fallback"]
)  # TensorFlow reads it no more
class SplitBatch(Transformed):
    """Each batch becomes `num_replicas` of them, of which the last may be short or empty."""

    num_replicas: int

    def __post_init__(self) -> None:
        require(self.num_replicas > 0, f"num_replicas = {self.num_replicas} is not positive")

    def state(self) -> dict[str, Any]:
        return {"batch": (), "piece": 0}

    def step(self, at: Cursor) -> Element | None:
        if not at.piece:
            if (batch := pull(at)) is None:
                return None
            require(all(map(np.ndim, batch)), "each component must have at least one dimension")
            at.batch = batch
        piece, at.piece = at.piece, (at.piece + 1) % self.num_replicas
        sizes = [-(-len(part) // self.num_replicas) for part in at.batch]
        return tuple(part[piece * size : (piece + 1) * size] for part, size in zip(at.batch, sizes))


@dataset("RebatchDatasetV2")
class Rebatch(Transformed):
    batch_sizes: np.ndarray
    drop_remainder: bool

    def __post_init__(self) -> None:
        fits = self.batch_sizes.ndim <= 1 and self.batch_sizes.size and self.batch_sizes.min() >= 0
        require(fits, "batch_sizes must be a scalar or a vector, and not negative")

    def state(self) -> dict[str, Any]:
        return {"rest": None, "turn": 0}

    def step(self, at: Cursor) -> Element | None:
        wanted = int(self.batch_sizes.flat[at.turn])
        pieces: list[Element] = []
        while wanted or not pieces:
            if at.rest is None or (wanted and not len(at.rest[0])):
                if (batch := pull(at)) is None:
                    break
                height(batch)
                at.rest = batch
            pieces.append(tuple(part[:wanted] for part in at.rest))
            at.rest = tuple(part[wanted:] for part in at.rest)
            wanted -= len(pieces[-1][0])
        at.turn = (at.turn + 1) % self.batch_sizes.size
        if not pieces or (wanted and self.drop_remainder):
            at.rest = None
            return None
        for parts in zip(*pieces):
            require(len({part.shape[1:] for part in parts}) == 1, "the batches differ in their rows' shapes")
        return tuple(map(np.concatenate, zip(*pieces)))

    def cardinality(self) -> int:
        return INFINITE if self.input_dataset.cardinality() == INFINITE else UNKNOWN
