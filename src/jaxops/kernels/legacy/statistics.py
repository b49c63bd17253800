"""Statistics of an input pipeline: how long its elements take, and how large they are."""

import array
import contextvars
import time

import numpy as np

from jaxops.errors import FailedPreconditionError
from jaxops.kernels import Resource, Store, kernel, require
from jaxops.kernels.data.dataset import DATA, Cursor, Dataset, Transformed, dataset, pull
from jaxops.kernels.data.elements import Element, as_array
from jaxops.kernels.store import shared_key
from jaxops.kernels.summary import building
from jaxops.kernels.summary.writers import SummaryWriter
from jaxops.schema import messages
from jaxops.schema.messages import Message

_STRING_BYTES = 24  # what TensorFlow counts for a string besides its characters


class Aggregator(Resource):
    """Keeps a histogram for each tag, to give on request."""

    def __init__(self) -> None:
        self.values: dict[bytes, array.array[float]] = {}

    def add(self, tag: bytes, value: float) -> None:
        self.values.setdefault(tag, array.array("d")).append(value)

    def histogram(self, tag: bytes) -> Message:
        return building.histogram(as_array(tag), np.array(self.values[tag]))

    def summary(self) -> Message:
        return messages.Summary(value=[self.histogram(tag).value[0] for tag in list(self.values)])


class WritingAggregator(Aggregator):
    """Gives its histograms to a summary writer instead."""

    writer: SummaryWriter | None = None

    def add(self, tag: bytes, value: float) -> None:
        super().add(tag, value)
        if self.writer:
            self.writer.write(np.array(len(self.values[tag])), summary=self.histogram(tag))

    def summary(self) -> Message:
        return messages.Summary()


# The aggregator of the pipeline that is being advanced, and the prefix of its tags.
_LISTENER = contextvars.ContextVar[tuple[Aggregator, bytes] | None]("jaxops_statistics", default=None)


@kernel("StatsAggregatorHandle", "ExperimentalStatsAggregatorHandle", host=DATA)
def aggregator(*, container: str, shared_name: str, node: str, store: Store) -> Aggregator:
    return store.shared(shared_key(node, container, shared_name), Aggregator, Aggregator)


@kernel("StatsAggregatorHandleV2", host=DATA)
def writing_aggregator(*, container: str, shared_name: str, node: str, store: Store) -> Aggregator:
    return store.shared(shared_key(node, container, shared_name), WritingAggregator, WritingAggregator)


@kernel("StatsAggregatorSummary", "ExperimentalStatsAggregatorSummary", host=DATA)
def summary(iterator: Aggregator) -> bytes:
    return iterator.summary().SerializeToString()


@kernel("StatsAggregatorSetSummaryWriter", host=DATA)
def set_writer(stats_aggregator: Aggregator, summary: SummaryWriter) -> None:
    if isinstance(stats_aggregator, WritingAggregator):
        require(not stats_aggregator.writer, "the aggregator already has a writer", FailedPreconditionError)
        stats_aggregator.writer = summary


class _Watched(Transformed):
    has_effects = True

    def cardinality(self) -> int:
        return self.input_dataset.cardinality()


def _record(tag: bytes, value: float) -> None:
    if listener := _LISTENER.get():
        listener[0].add(listener[1] + tag, value)


class Aggregated(_Watched):
    aggregator: Aggregator
    prefix: bytes

    def step(self, at: Cursor) -> Element | None:
        token = _LISTENER.set((self.aggregator, self.prefix))
        try:
            return pull(at)
        finally:
            _LISTENER.reset(token)


@dataset("SetStatsAggregatorDataset", "ExperimentalSetStatsAggregatorDataset")
def aggregated(
    input_dataset: Dataset, stats_aggregator: Aggregator, tag: bytes, counter_prefix: bytes
) -> Dataset:
    """`counter_prefix` names counters of TensorFlow's monitoring, which no op can read."""
    return Aggregated(input_dataset, stats_aggregator, tag and tag + b"::")


@dataset("LatencyStatsDataset", "ExperimentalLatencyStatsDataset")
class Latency(_Watched):
    tag: bytes

    def step(self, at: Cursor) -> Element | None:
        started = time.perf_counter_ns()
        if (element := pull(at)) is not None:
            _record(self.tag, (time.perf_counter_ns() - started) // 1000)
        return element


def _bytes(part: np.ndarray) -> int:
    if part.dtype.kind != "O":
        return part.nbytes
    return sum(_STRING_BYTES + len(item) for item in part.flat if isinstance(item, bytes))


@dataset("BytesProducedStatsDataset", "ExperimentalBytesProducedStatsDataset")
class BytesProduced(_Watched):
    tag: bytes

    def step(self, at: Cursor) -> Element | None:
        if (element := pull(at)) is not None:
            _record(self.tag, sum(_bytes(as_array(part)) for part in element))
        return element
