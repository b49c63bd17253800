"""The ops that parse tf.Example and tf.SequenceExample. Every version is a view of the newest."""

import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxops.errors import InvalidArgumentError
from jaxops.formats import wire
from jaxops.kernels import kernel, require
from jaxops.kernels.parsing.features import FeatureLists, Features, each, require_matching
from jaxops.kernels.strings.elements import mapped, one
from jaxops.schema import messages
from jaxops.schema.messages import Message
from jaxops.schema.tensors import PartialShape

PARSES = "it parses messages"

Keys = tuple[bytes, ...]
Types = Sequence[np.dtype]
Shapes = Sequence[PartialShape]


Listed = np.ndarray | Sequence[bytes] | Sequence[np.ndarray]  # keys, as an input, an attribute or a list


def _keys(given: Listed) -> list[bytes]:
    """Keys come as a vector, as a list of scalars or as an attribute."""
    if isinstance(given, np.ndarray):
        return given.ravel().tolist()
    return [key if isinstance(key, bytes) else one(key, "a key") for key in given]


def _require_names(names: np.ndarray | None, serialized: np.ndarray) -> None:
    if names is not None and names.size not in (0, serialized.size):
        raise InvalidArgumentError(
            f"there are {serialized.size} messages, so there must be as many names, or none"
        )


def _features(
    serialized: np.ndarray,
    keys: tuple[Listed, Listed, Listed],
    sparse_types: Types,
    defaults: list[np.ndarray],
    shapes: Shapes,
    ragged_types: Types,
) -> list[list[np.ndarray]]:
    """The outputs for some sparse, dense and ragged keys."""
    features = _read(serialized, keys, sparse_types, defaults, shapes, ragged_types)
    first_ragged = len(sparse_types) + len(defaults)
    rows = list(map(features.ragged, range(first_ragged, first_ragged + len(ragged_types))))
    return [
        *features.sparse(len(sparse_types)),
        list(map(features.dense, range(len(sparse_types), first_ragged), defaults, shapes)),
        [values for values, _ in rows],
        [splits for _, splits in rows],
    ]


class DenseRows(NamedTuple):
    """How to make a sparse feature dense. These are the arguments of `Features.rows`."""

    at: int
    width: int | None
    default: np.ndarray


def parse_into_rows(
    serialized: np.ndarray,
    names: np.ndarray,
    keys: tuple[Listed, Listed, Listed],
    sparse_types: Types,
    defaults: list[np.ndarray],
    shapes: Shapes,
    rows: Sequence[DenseRows],
) -> list[np.ndarray]:
    """Some sparse features as dense rows, and then the dense features."""
    _require_names(names, serialized)
    features = _read(serialized, keys, sparse_types, defaults, shapes, ())
    dense = map(features.dense, itertools.count(len(sparse_types)), defaults, shapes)
    return [*itertools.starmap(features.rows, rows), *dense]


def _read(
    serialized: np.ndarray,
    keys: tuple[Listed, Listed, Listed],
    sparse_types: Types,
    defaults: list[np.ndarray],
    shapes: Shapes,
    ragged_types: Types,
) -> Features:
    sparse, dense, ragged = map(_keys, keys)
    require_matching(sparse, sparse_types)
    require_matching(dense, defaults, shapes)
    require_matching(ragged, ragged_types)
    types = [*sparse_types, *[default.dtype for default in defaults], *ragged_types]
    return Features(serialized, tuple(zip(sparse + dense + ragged, types)))


@kernel("ParseExampleV2", host=PARSES)
def parse_example_v2(
    serialized: np.ndarray,
    names: np.ndarray | None,
    sparse_keys: Listed,
    dense_keys: Listed,
    ragged_keys: Listed,
    dense_defaults: list[np.ndarray],
    *,
    sparse_types: Types,
    ragged_value_types: Types = (),
    dense_shapes: Shapes,
) -> list[list[np.ndarray]]:
    _require_names(names, serialized)
    keys = sparse_keys, dense_keys, ragged_keys
    outputs = _features(serialized, keys, sparse_types, dense_defaults, dense_shapes, ragged_value_types)
    if not serialized.ndim:
        outputs[-1] = [splits[:0] for splits in outputs[-1]]
    return outputs


@kernel("ParseExample", host=PARSES)
def parse_example(
    serialized: np.ndarray,
    names: np.ndarray,
    sparse_keys: list[np.ndarray],
    dense_keys: list[np.ndarray],
    dense_defaults: list[np.ndarray],
    *,
    sparse_types: Types,
    dense_shapes: Shapes,
) -> list[list[np.ndarray]]:
    require(serialized.ndim == 1, f"serialized must be a vector, not of shape {list(serialized.shape)}")
    inputs = serialized, names, sparse_keys, dense_keys, (), dense_defaults
    return parse_example_v2(*inputs, sparse_types=sparse_types, dense_shapes=dense_shapes)[:4]


@kernel("ParseSingleExample", host=PARSES)
def parse_single_example(
    serialized: np.ndarray,
    dense_defaults: list[np.ndarray],
    *,
    sparse_keys: Keys,
    dense_keys: Keys,
    sparse_types: Types,
    dense_shapes: Shapes,
) -> list[list[np.ndarray]]:
    one(serialized, "serialized")
    inputs = serialized, None, sparse_keys, dense_keys, (), dense_defaults
    return parse_example_v2(*inputs, sparse_types=sparse_types, dense_shapes=dense_shapes)[:4]


@kernel("ParseSequenceExampleV2", host=PARSES)
def parse_sequence_example_v2(
    serialized: np.ndarray,
    debug_name: np.ndarray,
    context_sparse_keys: Listed,
    context_dense_keys: Listed,
    context_ragged_keys: Listed,
    feature_list_sparse_keys: Listed,
    feature_list_dense_keys: Listed,
    feature_list_ragged_keys: Listed,
    feature_list_dense_missing_assumed_empty: np.ndarray | list[bool],
    context_dense_defaults: list[np.ndarray],
    context_sparse_types: Types,
    context_dense_shapes: Shapes,
    feature_list_sparse_types: Types,
    feature_list_dense_types: Types,
    feature_list_dense_shapes: Shapes,
    context_ragged_value_types: Types = (),
    feature_list_ragged_value_types: Types = (),
) -> list[list[np.ndarray]]:
    _require_names(debug_name, serialized)
    outputs = _features(
        serialized,
        (context_sparse_keys, context_dense_keys, context_ragged_keys),
        context_sparse_types,
        context_dense_defaults,
        context_dense_shapes,
        context_ragged_value_types,
    )
    sparse, dense, ragged = map(
        _keys, (feature_list_sparse_keys, feature_list_dense_keys, feature_list_ragged_keys)
    )
    lists, optional = (
        FeatureLists(serialized, sparse + dense + ragged),
        np.ravel(feature_list_dense_missing_assumed_empty),
    )
    return [
        *outputs,
        *each(lists.sparse, 3, sparse, feature_list_sparse_types),
        *each(lists.dense, 2, dense, feature_list_dense_types, feature_list_dense_shapes, optional.tolist()),
        *each(lists.ragged, 3, ragged, feature_list_ragged_value_types),
    ]


@kernel("ParseSequenceExample", host=PARSES, ignores=["Ncontext_dense"])  # the number of defaults
def parse_sequence_example(
    serialized: np.ndarray,
    debug_name: np.ndarray,
    context_dense_defaults: list[np.ndarray],
    feature_list_dense_missing_assumed_empty: Keys | np.ndarray,
    context_sparse_keys: Keys | np.ndarray,
    context_dense_keys: Keys | np.ndarray,
    feature_list_sparse_keys: Keys | np.ndarray,
    feature_list_dense_keys: Keys | np.ndarray,
    context_sparse_types: Types,
    context_dense_shapes: Shapes,
    feature_list_sparse_types: Types,
    feature_list_dense_types: Types,
    feature_list_dense_shapes: Shapes,
) -> list[list[np.ndarray]]:
    optional = _keys(feature_list_dense_missing_assumed_empty)
    outputs = parse_sequence_example_v2(
        serialized,
        debug_name,
        context_sparse_keys,
        context_dense_keys,
        (),
        feature_list_sparse_keys,
        feature_list_dense_keys,
        (),
        [key in optional for key in _keys(feature_list_dense_keys)],
        context_dense_defaults,
        context_sparse_types,
        context_dense_shapes,
        feature_list_sparse_types,
        feature_list_dense_types,
        feature_list_dense_shapes,
    )
    return outputs[:4] + outputs[6:11]  # all but the ragged ones


@kernel("ParseSingleSequenceExample", host=PARSES)
def parse_single_sequence_example(
    serialized: np.ndarray,
    feature_list_dense_missing_assumed_empty: np.ndarray,
    context_sparse_keys: np.ndarray,
    context_dense_keys: np.ndarray,
    feature_list_sparse_keys: np.ndarray,
    feature_list_dense_keys: np.ndarray,
    context_dense_defaults: list[np.ndarray],
    debug_name: np.ndarray,
    context_sparse_types: Types,
    context_dense_shapes: Shapes,
    feature_list_sparse_types: Types,
    feature_list_dense_types: Types,
    feature_list_dense_shapes: Shapes,
) -> list[list[np.ndarray]]:
    one(serialized, "serialized")
    return parse_sequence_example(
        serialized,
        debug_name,
        context_dense_defaults,
        feature_list_dense_missing_assumed_empty,
        context_sparse_keys,
        context_dense_keys,
        feature_list_sparse_keys,
        feature_list_dense_keys,
        context_sparse_types,
        context_dense_shapes,
        feature_list_sparse_types,
        feature_list_dense_types,
        feature_list_dense_shapes,
    )[:-1]


def _unpacked(feature: Message) -> bytes:
    kind = feature.WhichOneof("kind")
    if kind is None:
        return b""
    field = feature.DESCRIPTOR.fields_by_name[kind]
    values = wire.view(wire.Field("value", 1, field.message_type.fields[0].type))(
        value=getattr(feature, kind).value
    )
    return wire.delimited(field.number, values.SerializeToString())


def _from_json(text: bytes) -> bytes:
    """TensorFlow transcodes as it reads: features keep the order of the text, and numbers are not packed."""
    from google.protobuf import json_format

    try:
        example = json_format.Parse(text, messages.Example())
    except json_format.ParseError as error:
        raise InvalidArgumentError(f"{text[:60]!r} is not an Example in JSON: {error}") from None
    if not example.HasField("features"):
        return b""
    entries = [
        wire.delimited(1, key.encode()) + wire.delimited(2, _unpacked(example.features.feature[key]))
        for key in json.loads(text)["features"].get("feature") or ()
    ]
    return wire.delimited(1, b"".join(wire.delimited(1, entry) for entry in entries))


@kernel("DecodeJSONExample", host=PARSES)
def decode_json_example(json_examples: np.ndarray) -> np.ndarray:
    return mapped(_from_json, json_examples)
