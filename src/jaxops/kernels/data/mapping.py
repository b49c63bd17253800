"""Datasets and ops that apply a function to each element."""

import collections
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops.errors import InvalidArgumentError, OpError, OutOfRangeError
from jaxops.kernels import kernel, require
from jaxops.kernels.data.batching import Batch
from jaxops.kernels.data.dataset import (
    AUTOTUNE,
    DATA,
    UNKNOWN,
    Cursor,
    Dataset,
    Transformed,
    dataset,
    pull,
    pull_until,
    require_parallelism,
)
from jaxops.kernels.data.elements import Element, Shapes, Types, as_array, batched, height, scalar, verified
from jaxops.kernels.data.functions import MOST_THREADS, Function, processors
from jaxops.kernels.data.prefetching import Prefetch, affordable
from jaxops.kernels.parsing.examples import parse_example_v2
from jaxops.schema import dtypes, tensors

Callback = Callable[..., Any]

# Results always keep their order, and the threads are our own.
ORDERING = ("sloppy", "deterministic", "use_unbounded_threadpool")

_SHARE, _MOST_BYTES_PER_THREAD, _BUDGETED_THREADS = 32, 20 * 2**20, 8
_LONG_RUN, _LONG_SECONDS = 256, 0.5  # past both, a run grows no more, as its first element waits for its last


class Applying(Transformed):
    """Applies a function to runs of elements, which grow while nobody can tell the difference."""

    function: Function
    threads: int = 1
    keeps_input = False

    def state(self) -> dict[str, Any]:
        return {"ready": collections.deque(), "run": self.threads}

    def refill(self, at: Cursor, wanted: int = 1) -> None:
        """wanted: how many elements are sure to be asked for, as by a batch."""
        run = at.run if self.repeatable else max(self.threads, min(at.run, wanted))
        elements: list[Element] = []
        failure = None
        try:
            while at.input and len(elements) < run:
                pull_until(at, elements, min(run, len(elements) + 16))
                # A large element, after small ones, ends the run.
                if at.input and self.threads <= len(elements) >= self._affordable(elements[-1]):
                    break
        except OpError as error:
            failure = error
        if elements:
            started = time.perf_counter()
            outcomes = self.function.each(elements, self.threads, self.repeatable or wanted > 1)
            at.ready.extend(zip(outcomes, elements) if self.keeps_input else outcomes)
            if self.function.takes_runs and not isinstance(outcomes[-1], OpError):
                is_slow = at.run >= _LONG_RUN and time.perf_counter() - started > _LONG_SECONDS
                longer = at.run if is_slow else 4 * at.run
                at.run = max(self.threads, min(longer, self._affordable(elements[-1], outcomes[-1])))
        if failure:
            at.ready.append((failure, ()) if self.keeps_input else failure)

    def _affordable(self, *elements: Element) -> int:
        """Large ones may pass the usual bound, so that each thread has a few to share its calls' cost."""
        large = affordable(*elements, budget=_MOST_BYTES_PER_THREAD * min(self.threads, _BUDGETED_THREADS))
        return max(affordable(*elements), min(large, _SHARE * self.threads))


class Map(Applying):
    preserve_cardinality: bool = True
    runs_ahead: bool = False

    def step(self, at: Cursor) -> Element | None:
        if not at.ready:
            self.refill(at)
            if not at.ready:
                return None
        outcome = at.ready.popleft()
        return outcome if type(outcome) is tuple else _end(outcome, self.preserve_cardinality)

    def extend(self, at: Cursor, elements: list[Element], size: int) -> None:
        while len(elements) < size:
            if not at.ready:
                self.refill(at, size - len(elements))
            if not at.ready or (element := self.step(at)) is None:
                return
            elements.append(element)

    def cardinality(self) -> int:
        return self.input_dataset.cardinality() if self.preserve_cardinality else UNKNOWN

    def get(self, index: int) -> Element:
        return self.function(*self.input_dataset.get(index))


def _end(error: OpError, preserve_cardinality: bool) -> Any:
    """A function may end the sequence by raising OutOfRangeError, unless its length was promised."""
    if not isinstance(error, OutOfRangeError):
        raise error
    require(not preserve_cardinality, f"the function ran out of range: {error}")


def _threads(num_parallel_calls: int) -> int:
    require_parallelism(num_parallel_calls)
    return processors() if num_parallel_calls == AUTOTUNE else min(num_parallel_calls, MOST_THREADS)


@dataset("MapDataset", "ExperimentalMapDataset", ignores=["force_synchronous"])  # it always is
def map_dataset(
    input_dataset: Dataset, other_arguments: list[Any], *, f: Callback, preserve_cardinality: bool
) -> Dataset:
    return Map(input_dataset, Function(f, other_arguments), 1, preserve_cardinality)


@dataset("ParallelMapDataset", "ParallelMapDatasetV2", ignores=ORDERING)
def parallel_map(
    input_dataset: Dataset,
    other_arguments: list[Any],
    num_parallel_calls: int,
    *,
    f: Callback,
    preserve_cardinality: bool,
) -> Dataset:
    threads = _threads(num_parallel_calls)
    mapped = Map(input_dataset, Function(f, other_arguments), threads, preserve_cardinality, True)
    return Prefetch(mapped, threads)


@dataset("MapAndBatchDataset", "ExperimentalMapAndBatchDataset")
def map_and_batch(
    input_dataset: Dataset,
    other_arguments: list[Any],
    batch_size: int,
    num_parallel_calls: int,
    drop_remainder: bool,
    *,
    f: Callback,
    preserve_cardinality: bool,
) -> Dataset:
    mapped = Map(
        input_dataset, Function(f, other_arguments), _threads(num_parallel_calls), preserve_cardinality, True
    )
    return Prefetch(Batch(mapped, batch_size, drop_remainder), 1)


class Filter(Applying):
    keeps_input = True

    def step(self, at: Cursor) -> Element | None:
        while at.ready or at.input:
            if not at.ready:
                self.refill(at)
                continue
            verdict, element = at.ready.popleft()
            if isinstance(verdict, OpError):
                raise verdict
            if scalar(verdict, np.bool_, "the predicate's result"):
                return element
        return None


@dataset("FilterDataset")
def filter_dataset(input_dataset: Dataset, other_arguments: list[Any], *, predicate: Callback) -> Dataset:
    return Filter(input_dataset, Function(predicate, other_arguments))


@dataset("ParallelFilterDataset", ignores=ORDERING)
def parallel_filter(
    input_dataset: Dataset, other_arguments: list[Any], num_parallel_calls: int, *, predicate: Callback
) -> Dataset:
    threads = _threads(num_parallel_calls)
    return Prefetch(Filter(input_dataset, Function(predicate, other_arguments), threads), threads)


@dataset("FilterByLastComponentDataset")
class FilterByLast(Transformed):
    def step(self, at: Cursor) -> Element | None:
        while (element := pull(at)) is not None:
            if scalar(element[-1:], np.bool_, "the last component"):
                return element[:-1]
        return None


class TakeWhile(Transformed):
    predicate: Function

    def step(self, at: Cursor) -> Element | None:
        element = pull(at)
        if element is None or scalar(self.predicate(*element), np.bool_, "the predicate's result"):
            return element
        at.input = None
        return None


@dataset("TakeWhileDataset", "ExperimentalTakeWhileDataset")
def take_while(input_dataset: Dataset, other_arguments: list[Any], *, predicate: Callback) -> Dataset:
    return TakeWhile(input_dataset, Function(predicate, other_arguments))


class Scan(Transformed):
    function: Function
    initial: Element
    output_types: Types
    output_shapes: Shapes
    preserve_cardinality: bool

    def state(self) -> dict[str, Any]:
        return {"state": self.initial}

    def step(self, at: Cursor) -> Element | None:
        if (element := pull(at)) is None:
            return None
        try:
            results = self.function(*at.state, *element)
        except OpError as error:
            return _end(error, self.preserve_cardinality)
        output = verified(results[len(at.state) :], self.output_types, self.output_shapes)
        at.state = results[: len(at.state)]
        return tuple(output)

    def cardinality(self) -> int:
        return self.input_dataset.cardinality() if self.preserve_cardinality else UNKNOWN


@dataset("ScanDataset", "ExperimentalScanDataset", ignores=["use_default_device"])
def scan(
    input_dataset: Dataset,
    initial_state: list[Any],
    other_arguments: list[Any],
    *,
    f: Callback,
    output_types: Types,
    output_shapes: Shapes,
    preserve_cardinality: bool,
) -> Dataset:
    function = Function(f, other_arguments)
    return Scan(
        input_dataset, function, tuple(initial_state), output_types, output_shapes, preserve_cardinality
    )


@kernel("ReduceDataset", host=DATA, ignores=["use_inter_op_parallelism", "metadata"])
def reduce(
    input_dataset: Dataset,
    initial_state: list[Any],
    other_arguments: list[Any],
    *,
    f: Callback,
    output_types: Types,
    output_shapes: Shapes,
) -> list[Any]:
    function, state = Function(f, other_arguments), tuple(initial_state)
    for element in input_dataset.start():
        state = function(*state, *element)
    return verified(state, output_types, output_shapes)


@kernel("MapDefun", host="it maps a function over rows", ignores=["max_intra_op_parallelism"])
def map_rows(
    arguments: list[np.ndarray],
    captured_inputs: list[Any],
    *,
    f: Callback,
    output_types: Types,
    output_shapes: Shapes,
) -> list[Any]:
    if not height(tuple(arguments)):
        known = all(shape is not None and None not in shape for shape in output_shapes)
        require(known, "with no rows, output_shapes must be fully defined")
        return [tensors.zeros((0, *shape), t.numpy) for t, shape in zip(output_types, output_shapes)]  # type: ignore[misc]
    rows = []
    for outcome in Function(f, captured_inputs).each(list(zip(*arguments))):
        if isinstance(outcome, OpError):
            raise outcome
        rows.append(outcome)
    verified(rows[0], output_types, output_shapes)
    return list(batched(rows))


@dataset("ParseExampleDataset", "ParseExampleDatasetV2", "ExperimentalParseExampleDataset", ignores=ORDERING)
def parse_examples(
    input_dataset: Dataset,
    num_parallel_calls: int,
    dense_defaults: list[np.ndarray],
    *,
    sparse_keys: tuple[bytes, ...],
    dense_keys: tuple[bytes, ...],
    sparse_types: Types,
    dense_shapes: Shapes,
    ragged_keys: tuple[bytes, ...] = (),
    ragged_value_types: Types = (),
    ragged_split_types: Types = (),
) -> Dataset:
    """An element has a component for each key, in sorted order. Sparse and ragged ones are variants."""
    from jaxops.kernels.ragged.variants import Ragged
    from jaxops.kernels.sparse.storing import serialize

    keys = sparse_keys, dense_keys, ragged_keys
    if len(set().union(*keys)) != sum(map(len, keys)):
        raise InvalidArgumentError("a key is given twice")

    def parse(*serialized: Any) -> list[Any]:
        *sparse, dense, values, splits = parse_example_v2(
            np.concatenate([as_array(part).ravel() for part in serialized]),
            None,
            *keys,
            dense_defaults,
            sparse_types=[dtype.numpy for dtype in sparse_types],
            ragged_value_types=[dtype.numpy for dtype in ragged_value_types],
            dense_shapes=dense_shapes,
        )
        found: dict[bytes, np.ndarray | Ragged] = dict(zip(dense_keys, dense))
        for key, dtype, *parts in zip(sparse_keys, sparse_types, *sparse):
            found[key] = serialize(*parts, T=dtype, out_type=dtypes.variant)
        for key, dtype, flat, rows in zip(ragged_keys, ragged_split_types, values, splits):
            found[key] = Ragged([rows.astype(dtype.numpy)], flat)
        return [found[key] for key in sorted(found)]

    function = Function(parse)
    function.repeatable = True
    return Prefetch(Map(input_dataset, function), _threads(num_parallel_calls))
