"""An iterator's position as bytes: JSON for the structure, and TensorProtos for the tensors.

The datasets of the pipeline are named by their place in it. One that a function made is stored as a graph.
"""

import collections
import json
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from jaxops import errors
from jaxops.errors import DataLossError, FailedPreconditionError, OpError
from jaxops.kernels import Cell, Resource, Store, Variant, require
from jaxops.kernels.control.containers import Optional
from jaxops.kernels.data.dataset import Cursor, Dataset, declared
from jaxops.kernels.data.elements import as_array
from jaxops.kernels.data.graphs import GraphWriter, rebuilt
from jaxops.kernels.data.handles import Dummy
from jaxops.kernels.data.saving import Compressed
from jaxops.kernels.data.shuffling import Seeds, resumed
from jaxops.kernels.data.sources import Listed
from jaxops.kernels.parsing import variants
from jaxops.kernels.random.generator import Generator
from jaxops.schema import dtypes, messages, tensors
from jaxops.schema.dtypes import DType
from jaxops.schema.messages import Message

TYPE_NAME = "jaxops::Iterator"
_VERSION = 1
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": collections.deque}


def _known(source: Dataset) -> list[Any]:
    """What a pipeline holds, and a position need only point to."""
    datasets = source.pipeline()
    given = [value for each in datasets if hasattr(each, "recipe") for value in each.recipe.flat_inputs()]
    seeds = [seeds for each in datasets for seeds in each.holdings(Seeds)]
    return [*datasets, *seeds, *(x for x in given if isinstance(x, Resource) and not isinstance(x, Dummy))]


def _outline(known: list[Any]) -> list[str]:
    return [type(each).__name__ for each in known]


class _Writer:
    def __init__(self, known: list[Any]) -> None:
        self.places = {each: place for place, each in enumerate(known)}
        self.count = len(known)
        self.tensors: list[Message] = []

    def _tensor(self, proto: Message) -> int:
        self.tensors.append(proto)
        return len(self.tensors) - 1

    def _array(self, array: np.ndarray) -> Any:
        if array.dtype.kind == "O" and array.size and not isinstance(array.flat[0], bytes):
            return ["objects", self(array.ravel().tolist()), self(array.shape)]
        return ["array", self._tensor(tensors.tensor_to_proto(array))]

    def _dataset(self, source: Dataset) -> Any:
        if isinstance(source, Listed):
            found = ["listed", *map(self, (source.elements, source.types, source.shapes))]
        else:
            feeds = {}

            def outside(graph: GraphWriter, value: Any, dtype: DType) -> str | None:
                made = isinstance(value, Dataset) and value not in self.places and value.recipe.op
                if made or isinstance(value, Dummy) or dtype not in (dtypes.variant, dtypes.resource):
                    return None
                name = graph.node("Placeholder", dtype=dtype)
                feeds[name] = value
                return name

            found = ["graph", *map(self, (GraphWriter(outside).finished(source), feeds))]
        known = _known(source)
        self.places |= {
            each: self.count + place for place, each in enumerate(known) if each not in self.places
        }
        self.count += len(known)
        return [*found, self([each.source for each in known if isinstance(each, Seeds)])]

    def __call__(self, value: Any) -> Any:
        match value:
            case np.ndarray() | np.generic():
                return self._array(np.asarray(value))
            case None | bool() | int() | str():
                return value
            case bytes():
                return ["bytes", self._array(as_array(value))]
            case list() | tuple() | collections.deque():
                return [type(value).__name__, *map(self, value)]
            case dict():
                return ["dict", self(list(value.items()))]
            case Cursor():
                value.dataset.pause(value)
                return ["cursor", self({name: x for name, x in vars(value).items() if name != "live"})]
            case Generator():
                return ["random", self(value.stream), value.position]
            case OpError():
                return ["error", type(value).__name__, value.message, value.node, value.op_type]
            case DType():
                return ["dtype", value.enum]
            case Resource() | Dataset() if value in self.places:
                return ["known", self.places[value]]
            case Dataset():
                return self._dataset(value)
            case Optional():
                return ["optional", self(value.forms), self(np.asarray(value.present))]
            case Compressed():
                return ["compressed", self(value.element)]
            case Variant():
                return ["variant", self._tensor(variants.to_proto(value))]
        require(
            getattr(value, "name", ""), f"a {type(value).__name__} cannot be saved", FailedPreconditionError
        )
        return ["variable" if isinstance(value, Cell) else "resource", value.name]


class _Reader:
    def __init__(self, known: list[Any], protos: Any, store: Store) -> None:
        self.known, self.tensors, self.store = list(known), protos, store

    def _made(self, source: Dataset, streams: Any) -> Dataset:
        known = _known(source)
        self.known += known
        _reseed(known, self(streams))
        return source

    def __call__(self, item: Any) -> Any:
        match item:
            case [("list" | "tuple" | "deque") as kind, *items]:
                return _SEQUENCES[kind](map(self, items))
            case ["array", place]:
                return tensors.tensor_from_proto(self.tensors[place])
            case ["bytes", array]:
                return self(array).item()
            case ["objects", items, shape]:
                return tensors.object_array(self(items), self(shape))
            case ["dict", pairs]:
                return dict(self(pairs))
            case ["cursor", state]:
                return Cursor(**self(state))
            case ["random", stream, position]:
                return resumed(self(stream), position)
            case ["error", kind, *details] if kind.endswith("Error"):
                return getattr(errors, kind)(*details)
            case ["dtype", number]:
                return dtypes.from_enum(number)
            case ["known", place]:
                return self.known[place]
            case ["listed", elements, types, shapes, streams]:
                rows = self(elements)
                return self._made(
                    declared(Listed(len(rows), rows), self(types), self(shapes), self.store), streams
                )
            case ["graph", graph, feeds, streams]:
                return self._made(rebuilt(self(graph), self.store, self(feeds)), streams)
            case ["optional", forms, present]:
                return Optional(self(forms), self(present))
            case ["compressed", element]:
                return Compressed(self(element))
            case ["variant", place]:
                return variants.from_proto(self.tensors[place]).item()
            case [("variable" | "resource") as kind, name]:
                return (self.store.cells if kind == "variable" else self.store.resources)[name]
            case list() | dict():
                raise ValueError(item)
        return item


def _reseed(known: list[Any], streams: list[Generator]) -> None:
    for seeds, stream in zip([each for each in known if isinstance(each, Seeds)], streams, strict=True):
        seeds.source = stream


def encoded(source: Dataset, cursor: Cursor) -> bytes:
    """A serialised VariantTensorDataProto."""
    known = _known(source)
    write = _Writer(known)
    state = {"version": _VERSION, "outline": _outline(known), "cursor": write(cursor)}
    state["streams"] = write([each.source for each in known if isinstance(each, Seeds)])
    metadata = json.dumps(state, separators=(",", ":")).encode()
    return messages.VariantTensorDataProto(
        type_name=TYPE_NAME, metadata=metadata, tensors=write.tensors
    ).SerializeToString()


def decoded(source: Dataset, data: bytes, store: Store) -> Cursor:
    known = _known(source)
    try:
        proto = messages.VariantTensorDataProto.FromString(data)
        message = f"the position was saved as a {proto.type_name!r}, which only TensorFlow reads"
        require(proto.type_name == TYPE_NAME, message, errors.UnimplementedError)
        state = json.loads(proto.metadata)
        require(state["version"] == _VERSION, "a newer jaxops saved the position", errors.UnimplementedError)
        message = f"the position is of another pipeline: {state['outline']}, not {_outline(known)}"
        require(state["outline"] == _outline(known), message, FailedPreconditionError)
        read = _Reader(known, proto.tensors, store)
        cursor, streams = read(state["cursor"]), read(state["streams"])
        require(isinstance(cursor, Cursor), "the saved position is corrupt", DataLossError)
        _reseed(known, streams)
    except (DecodeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataLossError(f"the saved position is corrupt: {error!r}") from None
    return cursor
