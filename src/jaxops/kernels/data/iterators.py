"""Iterators, and the other ops that consume a dataset."""

import collections
import itertools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    OutOfRangeError,
)
from jaxops.kernels import Resource, Store, Variant, kernel, require
from jaxops.kernels.control.containers import Optional
from jaxops.kernels.data import positions
from jaxops.kernels.data.dataset import DATA, UNKNOWN, Cursor, Dataset
from jaxops.kernels.data.elements import Element, Shapes, Types, as_array, verified
from jaxops.kernels.data.functions import Function
from jaxops.kernels.data.graphs import FAIL_ON_STATE, require_no_state
from jaxops.kernels.data.handles import Deleter
from jaxops.kernels.data.hints import check_assertions
from jaxops.kernels.data.interleaving import dataset_of
from jaxops.kernels.data.prefetching import settle
from jaxops.kernels.lookup.tables import HashTable
from jaxops.kernels.parsing.variants import Encoded
from jaxops.kernels.store import shared_key
from jaxops.kernels.strings.elements import one
from jaxops.schema import tensors

_serials = itertools.count()


def _functions(source: Dataset) -> list[Any]:
    return [function.f for each in source.pipeline() for function in each.holdings(Function)]


def _started(source: Dataset) -> Cursor:
    """As in TensorFlow, each iterator starts the seeded random ops of its functions anew."""
    check_assertions(source)
    functions = _functions(source)
    if drawing := [f for f in functions if getattr(f, "only_draws", False)]:
        # An earlier iterator that is still reading ahead would take some of the new draws.
        settle(lambda other: any(f in drawing for f in _functions(other)))
    for f in functions:
        getattr(f, "restart", tuple)()
    return source.start()


class Iterator(Resource):
    """One that is `counted` lives while a handle refers to it, and deleting it does nothing."""

    def __init__(self, types: Types, shapes: Shapes, counted: bool = False) -> None:
        self.types, self.shapes, self.lock = types, shapes, threading.RLock()
        self._counted, self._deleted = counted, False
        self._running: tuple[Dataset, Cursor] | None = None

    @property
    def begun(self) -> bool:
        return self._running is not None

    def require_structure(self, types: Types | None, shapes: Shapes | None) -> None:
        if (types, shapes) == (self.types, self.shapes):
            return
        require(not types or types == self.types, f"the iterator gives {self.types}, not {types}")
        fits = not shapes or (
            len(shapes) == len(self.shapes) and all(map(tensors.compatible, shapes, self.shapes))
        )
        require(fits, f"the iterator gives the shapes {self.shapes}, not {shapes}")

    def _require_alive(self) -> None:
        require(not self._deleted, "the iterator has been deleted", NotFoundError)

    def begin(self, source: Dataset) -> None:
        self._require_alive()
        self.require_structure(source.types, source.shapes)
        self._running = source, _started(source)

    def running(self) -> tuple[Dataset, Cursor]:
        self._require_alive()
        running = self._running
        require(running, "the iterator is not initialised; run its initialiser", FailedPreconditionError)
        return running  # type: ignore[return-value]

    def next(self) -> Element | None:
        with self.lock:
            return self.running()[1].next()

    def restore(self, data: bytes, store: Store) -> None:
        with self.lock:
            source, _ = self.running()
            self._running = source, positions.decoded(source, data, store)

    def delete(self) -> None:
        if not self._counted:
            self._require_alive()
            self._deleted = True
            self.close()

    def close(self) -> None:
        self._running = None


def _shared(store: Store, key: str, create: Callable[[], Any], types: Types, shapes: Shapes) -> Any:
    found = store.shared(key, Iterator, create)
    found.require_structure(types, shapes)
    return found


@kernel("Iterator", "IteratorV2", host=DATA)
def iterator(
    *, shared_name: str, container: str, output_types: Types, output_shapes: Shapes, node: str, store: Store
) -> Iterator:
    structure = output_types, output_shapes
    return _shared(store, shared_key(node, container, shared_name), lambda: Iterator(*structure), *structure)


@kernel("AnonymousIterator", host=DATA)
def anonymous(*, output_types: Types, output_shapes: Shapes) -> Iterator:
    return Iterator(output_types, output_shapes)


@kernel("AnonymousIteratorV2", host=DATA)
def anonymous_v2(*, output_types: Types, output_shapes: Shapes) -> tuple[Iterator, Deleter]:
    return Iterator(output_types, output_shapes, counted=True), Deleter()


@kernel("AnonymousIteratorV3", host=DATA)
def anonymous_v3(*, output_types: Types, output_shapes: Shapes) -> Iterator:
    return Iterator(output_types, output_shapes, counted=True)


@kernel("DeleteIterator", host=DATA)
def delete(handle: Iterator, deleter: Variant) -> None:
    handle.delete()


@kernel("OneShotIterator", host=DATA)
def one_shot(
    *,
    dataset_factory: Callable[..., Any],
    shared_name: str,
    container: str,
    output_types: Types,
    output_shapes: Shapes,
    node: str,
    store: Store,
) -> Iterator:
    structure = output_types, output_shapes
    found = store.resources.get(key := shared_key(node, container, shared_name))
    if not (isinstance(found, Iterator) and found.begun):
        found = _shared(store, key, lambda: Iterator(*structure), *structure)
        with found.lock:
            if not found.begun:
                found.begin(dataset_of(Function(dataset_factory)()))
    return found


@kernel("MakeIterator", host=DATA)
def make_iterator(dataset: Dataset, iterator: Iterator) -> None:
    iterator.begin(dataset)


def _outputs(element: Element | None, types: Types, shapes: Shapes) -> list[Any]:
    if element is None:
        raise OutOfRangeError("the sequence has ended")
    return verified(element, types, shapes)


@kernel("IteratorGetNext", "IteratorGetNextSync", host=DATA, blocks="takes")
def get_next(iterator: Iterator, *, output_types: Types, output_shapes: Shapes) -> list[Any]:
    return _outputs(iterator.next(), output_types, output_shapes)


@kernel("IteratorGetNextAsOptional", host=DATA, blocks="takes")
def get_next_as_optional(iterator: Iterator, *, output_types: Types, output_shapes: Shapes) -> Optional:
    element = iterator.next()
    return Optional() if element is None else Optional.of(verified(element, output_types, output_shapes))


@kernel("IteratorToStringHandle", "MultiDeviceIteratorToStringHandle", host=DATA)
def to_handle(resource_handle: Iterator, *, store: Store) -> bytes:
    if not resource_handle.name:
        store.shared(f"_AnonymousIterator{next(_serials)}", Iterator, lambda: resource_handle)
    return resource_handle.name.encode(errors="surrogateescape")


@kernel(
    "IteratorFromStringHandle", "IteratorFromStringHandleV2", "MultiDeviceIteratorFromStringHandle", host=DATA
)
def from_handle(
    string_handle: np.ndarray, *, output_types: Types, output_shapes: Shapes, store: Store
) -> Iterator:
    name = one(string_handle, "string_handle").decode(errors="surrogateescape")
    found = store.resources.get(name)
    if not isinstance(found, Iterator):
        raise InvalidArgumentError(f"{name!r} is not the handle of one of this session's iterators")
    found.require_structure(output_types, output_shapes)
    return found


@kernel("IteratorGetDevice", "ExperimentalIteratorGetDevice", host=DATA)
def device(resource: Iterator) -> bytes:
    return b"/job:localhost/replica:0/task:0/device:CPU:0"


@kernel("SerializeIterator", host=DATA)
def serialize(resource_handle: Iterator, *, external_state_policy: int) -> np.ndarray:
    with resource_handle.lock:
        source, cursor = resource_handle.running()
        if external_state_policy == FAIL_ON_STATE:
            require_no_state(source)
        return tensors.object_array([Encoded(positions.encoded(source, cursor))])


@kernel("DeserializeIterator", host=DATA)
def deserialize(resource_handle: Iterator, serialized: np.ndarray, *, store: Store) -> None:
    parts = as_array(serialized).ravel()
    require(parts.size and isinstance(parts[0], Encoded), "the variant is not an iterator's position")
    resource_handle.restore(parts[0].data, store)


class Dealer(Iterator):
    """Deals a dataset's elements to several devices in turn."""

    def __init__(self, devices: int, types: Types, shapes: Shapes, counted: bool = False) -> None:
        super().__init__(types, shapes, counted)
        self.hands = [collections.deque[Element | OpError | None]() for _ in range(devices)]
        self.incarnation, self._turn = 0, 0

    def begin(self, source: Dataset) -> None:
        with self.lock:
            super().begin(source)
            self.hands = [collections.deque() for _ in self.hands]
            self.incarnation, self._turn = self.incarnation + 1, 0

    def next_for(self, shard: int, incarnation: int) -> Element | None:
        with self.lock:
            self.running()
            require(incarnation == self.incarnation, f"the iterator's incarnation is not {incarnation}")
            require(0 <= shard < len(self.hands), f"shard_num = {shard} is not in [0, {len(self.hands)})")
            while not self.hands[shard]:
                try:
                    self.hands[self._turn].append(self.next())
                except OpError as error:
                    self.hands[self._turn].append(error)
                self._turn = (self._turn + 1) % len(self.hands)
            outcome = self.hands[shard].popleft()
        if isinstance(outcome, OpError):
            raise outcome
        return outcome


@kernel("MultiDeviceIterator", host=DATA)
def dealer(
    *,
    devices: tuple[str, ...],
    shared_name: str,
    container: str,
    output_types: Types,
    output_shapes: Shapes,
    node: str,
    store: Store,
) -> Dealer:
    structure, key = (output_types, output_shapes), shared_key(node, container, shared_name)
    return _shared(store, key, lambda: Dealer(len(devices), *structure), *structure)


@kernel("AnonymousMultiDeviceIteratorV3", host=DATA)
def anonymous_dealer(*, devices: tuple[str, ...], output_types: Types, output_shapes: Shapes) -> Dealer:
    return Dealer(len(devices), output_types, output_shapes, counted=True)


@kernel("AnonymousMultiDeviceIterator", host=DATA)
def deletable_dealer(
    *, devices: tuple[str, ...], output_types: Types, output_shapes: Shapes
) -> tuple[Dealer, Deleter]:
    return Dealer(len(devices), output_types, output_shapes, counted=True), Deleter()


@kernel("MultiDeviceIteratorInit", host=DATA)
def begin_dealing(dataset: Dataset, multi_device_iterator: Dealer, max_buffer_size: np.ndarray) -> int:
    multi_device_iterator.begin(dataset)
    return multi_device_iterator.incarnation


@kernel("MultiDeviceIteratorGetNextFromShard", host=DATA, blocks="takes")
def deal(
    multi_device_iterator: Dealer,
    shard_num: np.ndarray,
    incarnation_id: np.ndarray,
    *,
    output_types: Types,
    output_shapes: Shapes,
) -> list[Any]:
    element = multi_device_iterator.next_for(
        one(shard_num, "shard_num"), one(incarnation_id, "incarnation_id")
    )
    return _outputs(element, output_types, output_shapes)


@kernel("DeleteMultiDeviceIterator", host=DATA)
def delete_dealer(multi_device_iterator: Dealer, iterators: list[Resource], deleter: Variant) -> None:
    multi_device_iterator.delete()


# The options only allow more effort to be spent.
@kernel("DatasetCardinality", "ExperimentalDatasetCardinality", host=DATA, ignores=["cardinality_options"])
def cardinality(input_dataset: Dataset) -> int:
    return input_dataset.cardinality()


@kernel("GetElementAtIndex", host=DATA)
def element_at(
    dataset: Dataset, index: np.ndarray, *, output_types: Types, output_shapes: Shapes
) -> list[Any]:
    source = dataset.simplified if dataset.cardinality() == UNKNOWN else dataset
    return verified(source.at_index(one(index, "index")), output_types, output_shapes)


@kernel("DatasetToSingleElement", host=DATA, ignores=["metadata"])
def single_element(dataset: Dataset, *, output_types: Types, output_shapes: Shapes) -> list[Any]:
    found = list(itertools.islice(dataset.start(), 2))
    require(len(found) == 1, f"the dataset has {'several' if found else 'no'} elements, expected one")
    return verified(found[0], output_types, output_shapes)


@kernel("InitializeTableFromDataset", host=DATA)
def initialize_table(table_handle: HashTable, dataset: Dataset) -> None:
    keys, values = [np.zeros(0, table_handle.key_dtype)], [np.zeros(0, table_handle.value_dtype)]
    for element in dataset.start():
        pair = list(map(as_array, element))
        require(
            [part.ndim for part in pair] == [0, 0], "each element must be a scalar key and a scalar value"
        )
        table_handle.require_types(pair[0].dtype, pair[1].dtype)
        keys.append(pair[0].ravel())
        values.append(pair[1].ravel())
    table_handle.replace(np.concatenate(keys), np.concatenate(values))
