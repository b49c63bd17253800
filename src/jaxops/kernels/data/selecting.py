"""Datasets that pick, repeat and join the elements of others."""

import collections
import itertools
import logging
import operator
from typing import Any

import numpy as np

from jaxops.errors import CancelledError, FailedPreconditionError, InvalidArgumentError, OpError
from jaxops.kernels import require
from jaxops.kernels.data.dataset import INFINITE, UNKNOWN, Cursor, Dataset, Transformed, dataset, pull
from jaxops.kernels.data.elements import Element, Types, as_array, scalar
from jaxops.schema import dtypes

SHARD_HINT = -1  # marks the place for AutoShardDataset


@dataset("TakeDataset")
class Take(Transformed):
    count: int

    def start(self) -> Cursor:
        return Cursor(dataset=self, input=self.input_dataset.start() if self.count else None, taken=0)

    def step(self, at: Cursor) -> Element | None:
        if at.taken == self.count:
            at.input = None
        element = pull(at)
        at.taken += element is not None
        return element

    def cardinality(self) -> int:
        size = self.input_dataset.cardinality()
        if size == UNKNOWN or self.count < 0:
            return size
        return self.count if size == INFINITE else min(size, self.count)

    def get(self, index: int) -> Element:
        return self.input_dataset.get(index)


@dataset("SkipDataset")
class Skip(Transformed):
    count: int

    def start(self) -> Cursor:
        return Cursor(
            dataset=self, input=self.input_dataset.start() if self.count >= 0 else None, skipped=False
        )

    def step(self, at: Cursor) -> Element | None:
        if not at.skipped:  # after an error, TensorFlow counts from the start again
            collections.deque(itertools.islice(at.input or (), max(0, self.count)), 0)
            at.skipped = True
        return pull(at)

    def cardinality(self) -> int:
        size = self.input_dataset.cardinality()
        return size if size < 0 else 0 if self.count < 0 else max(0, size - self.count)

    def get(self, index: int) -> Element:
        return self.input_dataset.get(index + self.count)


@dataset("RepeatDataset")
class Repeat(Transformed):
    count: int

    @property
    def fused(self) -> bool:
        is_one_op = not hasattr(self.input_dataset, "recipe")
        return is_one_op or self.fuses_with("ShuffleDataset", "ShuffleDatasetV2", "ShuffleDatasetV3")

    def start(self) -> Cursor:
        first = self.input_dataset.start() if self.count else None
        return Cursor(dataset=self, input=first, epoch=0, empty=True)

    def step(self, at: Cursor) -> Element | None:
        while at.input:
            if (element := at.input.next()) is not None:
                at.empty = False
                return element
            self._end_epoch(at)
        return None

    def extend(self, at: Cursor, elements: list[Element], size: int) -> None:
        while at.input and (before := len(elements)) < size:
            try:
                at.input.extend(elements, size)
            finally:
                at.empty &= len(elements) == before
            if len(elements) < size:
                self._end_epoch(at)

    def _end_epoch(self, at: Cursor) -> None:
        at.epoch += 1
        over = at.epoch == self.count or (at.empty and self.count < 0)
        if at.epoch == self.count and not self.fused:
            self.input_dataset.start()  # as TensorFlow does, which uses up a shuffle's next seeds
        at.input, at.empty = None if over else self.input_dataset.start(), True

    def cardinality(self) -> int:
        size = self.input_dataset.cardinality()
        if not (size and self.count):
            return 0
        return INFINITE if self.count < 0 else size if size < 0 else size * self.count

    def get(self, index: int) -> Element:
        return self.input_dataset.get(index % self.input_dataset.cardinality())


@dataset("ShardDataset")
class Shard(Transformed):
    num_shards: int
    index: int
    require_non_empty: bool = False

    def __post_init__(self) -> None:
        fits = self.num_shards == SHARD_HINT or 0 <= self.index < self.num_shards
        require(fits, f"index = {self.index} is not in [0, num_shards = {self.num_shards})")

    def state(self) -> dict[str, Any]:
        message = "a shard hint needs an AutoShardDataset with the policy HINT"
        require(self.num_shards != SHARD_HINT, message, FailedPreconditionError)
        return {"seen": 0}

    def step(self, at: Cursor) -> Element | None:
        while (element := pull(at)) is not None:
            at.seen += 1
            if (at.seen - 1) % self.num_shards == self.index:
                break
        while self.require_non_empty and at.seen < self.num_shards:
            enough = element is not None and pull(at) is not None
            require(enough, f"there are only {at.seen} elements, or files, for {self.num_shards} shards")
            at.seen += 1
        return element

    def cardinality(self) -> int:
        size = self.input_dataset.cardinality()
        return size if size < 0 else len(range(self.index, size, self.num_shards))

    def get(self, index: int) -> Element:
        return self.input_dataset.get(self.index + index * self.num_shards)


def _require_same_types(datasets: list[Dataset]) -> None:
    types = {each.types for each in datasets} - {None}
    require(len(types) <= 1, f"the datasets differ in their types: {types}")


@dataset("ConcatenateDataset")
class Concatenate(Transformed):
    another_dataset: Dataset

    def __post_init__(self) -> None:
        _require_same_types([self.input_dataset, self.another_dataset])

    def state(self) -> dict[str, Any]:
        return {"second": False}

    def step(self, at: Cursor) -> Element | None:
        element = pull(at)
        if element is None and not at.second:
            at.input, at.second = self.another_dataset.start(), True
            return pull(at)
        return element

    def cardinality(self) -> int:
        sizes = self.input_dataset.cardinality(), self.another_dataset.cardinality()
        return INFINITE if INFINITE in sizes else UNKNOWN if UNKNOWN in sizes else sum(sizes)

    def get(self, index: int) -> Element:
        size = self.input_dataset.cardinality()
        return self.input_dataset.get(index) if index < size else self.another_dataset.get(index - size)


@dataset("WeightedFlatMapDataset")
def weighted(input_datasets: list[Dataset], weights: list[np.ndarray]) -> Dataset:
    """The inputs one after another, each cut short so that their sizes are in proportion to the weights."""
    sizes, shares = [each.cardinality() for each in input_datasets], [*map(float, weights)]
    require(len(sizes) == len(shares), f"there are {len(shares)} weights for {len(sizes)} datasets")
    require(min(shares) > 0, f"the weights must be positive, but are {shares}")
    require(min(sizes) >= 0, "each dataset needs a known, finite size")
    _require_same_types(input_datasets)
    scaled = [size * share / max(shares) for size, share in zip(sizes, shares)]
    counts = [int(min(scaled) * share / shares[scaled.index(min(scaled))]) for share in shares]
    require(
        all(map(operator.le, counts, sizes)), f"the weights need {counts} elements, but there are {sizes}"
    )
    return _Joined([*map(Take, input_datasets, counts)])


class _Joined(Dataset):
    """Datasets of known sizes, one after another. Its stored positions differ from `Concatenate`'s."""

    parts: list[Dataset]

    def start(self) -> Cursor:
        return Cursor(dataset=self, inputs=[each.start() for each in self.parts])

    def step(self, at: Cursor) -> Element | None:
        while at.inputs and (element := at.inputs[0].next()) is None:
            at.inputs = at.inputs[1:]
        return element if at.inputs else None

    def cardinality(self) -> int:
        return sum(each.cardinality() for each in self.parts)

    def get(self, index: int) -> Element:
        for part in self.parts:
            if index < part.cardinality():
                break
            index -= part.cardinality()
        return part.get(index)


@dataset("ZipDataset")
class Zip(Dataset):
    input_datasets: list[Dataset]

    def start(self) -> Cursor:
        return Cursor(dataset=self, inputs=[each.start() for each in self.input_datasets])

    def step(self, at: Cursor) -> Element | None:
        """Every input advances even if one fails, so that they stay in step."""
        parts: Element = ()
        failure = None
        for cursor in at.inputs:
            try:
                element = cursor.next()
            except OpError as error:
                failure = failure or error
                continue
            if element is None:
                at.inputs = []
                break
            parts += element
        if failure:
            raise failure
        return parts if at.inputs else None

    def cardinality(self) -> int:
        sizes = {each.cardinality() for each in self.input_datasets}
        return min(sizes - {INFINITE}, default=INFINITE)

    def get(self, index: int) -> Element:
        return tuple(part for each in self.input_datasets for part in each.get(index))


@dataset("DirectedInterleaveDataset", "ExperimentalDirectedInterleaveDataset")
class Directed(Transformed):
    data_input_datasets: list[Dataset]
    stop_on_empty_dataset: bool = False

    def __post_init__(self) -> None:
        require(self.input_dataset.types in (None, (dtypes.int64,)), "the selector must give int64 scalars")
        _require_same_types(self.data_input_datasets)

    def state(self) -> dict[str, Any]:
        return {"choices": [each.start() for each in self.data_input_datasets]}

    def step(self, at: Cursor) -> Element | None:
        while (selector := pull(at)) is not None:
            chosen = scalar(selector, np.int64, "the selector's element")
            if not 0 <= chosen < len(at.choices):
                raise InvalidArgumentError(f"the selector gave {chosen}, not in [0, {len(at.choices)})")
            if at.choices[chosen]:
                if (element := at.choices[chosen].next()) is not None:
                    return element
                at.choices[chosen] = None
                if self.stop_on_empty_dataset or not any(at.choices):
                    at.input = None
        at.choices = []
        return None

    def cardinality(self) -> int:
        return INFINITE if any(d.cardinality() == INFINITE for d in self.data_input_datasets) else UNKNOWN


@dataset("UniqueDataset", "ExperimentalUniqueDataset")
class Unique(Transformed):
    output_types: Types

    def __post_init__(self) -> None:
        fits = self.output_types in [(dtypes.int32,), (dtypes.int64,), (dtypes.string,)]
        require(fits, "the elements must be one tensor of int32, int64 or strings")

    def state(self) -> dict[str, Any]:
        return {"seen": {}}

    def step(self, at: Cursor) -> Element | None:
        while (element := pull(at)) is not None:
            array = as_array(element[0])
            key = array.shape, *array.ravel().tolist()
            if key not in at.seen:
                at.seen[key] = None
                break
        return element


@dataset("IgnoreErrorsDataset", "ExperimentalIgnoreErrorsDataset")
class IgnoreErrors(Transformed):
    log_warning: bool

    def step(self, at: Cursor) -> Element | None:
        while True:
            try:
                return pull(at)
            except CancelledError:
                raise
            except OpError as error:
                if self.log_warning:
                    logging.getLogger("jaxops").warning("a dataset skipped an element: %s", error)


@dataset("AssertCardinalityDataset")
class AssertCardinality(Transformed):
    expected: int

    def state(self) -> dict[str, Any]:
        return {"seen": 0}

    def step(self, at: Cursor) -> Element | None:
        element = pull(at)
        at.seen += element is not None
        if at.seen != self.expected if element is None else at.seen > self.expected != INFINITE:
            found = f"{at.seen}" if element is None else f"at least {at.seen}"
            wanted = "no end" if self.expected == INFINITE else self.expected
            raise FailedPreconditionError(f"the dataset has {found} elements, expected {wanted}")
        return element

    def cardinality(self) -> int:
        return self.expected

    def get(self, index: int) -> Element:
        size = self.input_dataset.cardinality()
        message = f"the dataset has {size} elements, expected {self.expected}"
        require(size < 0 or index < size, message, FailedPreconditionError)
        return self.input_dataset.get(index)
