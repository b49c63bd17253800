"""Creating, filling and reading tables."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops.errors import InvalidArgumentError, OutOfRangeError
from jaxops.formats.numbers import parse_numbers
from jaxops.formats.streams import VerbatimLineReader
from jaxops.kernels import Store, kernel, require
from jaxops.kernels.array.arguments import require_rank
from jaxops.kernels.lookup.dense import DenseTable
from jaxops.kernels.lookup.tables import HashTable, MutableTable, Table
from jaxops.kernels.store import shared_key
from jaxops.kernels.strings.elements import one
from jaxops.kernels.traits import REPEATABLE
from jaxops.schema.tensors import PartialShape, object_array

TABLE = "it uses a lookup table"
_WHOLE_LINE, _LINE_NUMBER = -2, -1

# A table without a shared name is stored under its node's name, whether it asks for that or not.
_BY_NODE = ["use_node_name_sharing"]


def _shape(value_shape: PartialShape) -> Any:
    defined = value_shape is not None and None not in value_shape and len(value_shape) <= 1
    require(defined, f"value_shape = {value_shape} is not that of a scalar or vector")
    return value_shape


def _shared(
    store: Store, key: str, key_dtype: np.dtype, value_dtype: np.dtype, create: Callable[[], Table]
) -> Table:
    table = store.shared(key, Table, create)
    table.require_types(key_dtype, value_dtype)
    return table


@kernel("AnonymousHashTable", host=TABLE)
def new_hash_table(*, key_dtype: np.dtype, value_dtype: np.dtype) -> Table:
    return HashTable(key_dtype, value_dtype)


@kernel("AnonymousMutableHashTable", "AnonymousMutableHashTableOfTensors", host=TABLE)
def new_mutable_table(*, key_dtype: np.dtype, value_dtype: np.dtype, value_shape: PartialShape = ()) -> Table:
    return MutableTable(key_dtype, value_dtype, _shape(value_shape))


@kernel("AnonymousMutableDenseHashTable", host=TABLE)
def new_dense_table(
    empty_key: np.ndarray,
    deleted_key: np.ndarray | None,
    value_dtype: np.dtype,
    value_shape: PartialShape,
    initial_num_buckets: int,
    max_load_factor: float,
) -> Table:
    return DenseTable(
        empty_key, deleted_key, value_dtype, _shape(value_shape), initial_num_buckets, max_load_factor
    )


@kernel("HashTable", "HashTableV2", host=TABLE, ignores=_BY_NODE)
def hash_table(
    *, container: str, shared_name: str, key_dtype: np.dtype, value_dtype: np.dtype, node: str, store: Store
) -> Table:
    key = shared_key(node, container, shared_name)
    return _shared(store, key, key_dtype, value_dtype, lambda: HashTable(key_dtype, value_dtype))


@kernel("MutableHashTable", "MutableHashTableV2", host=TABLE, ignores=_BY_NODE)
@kernel("MutableHashTableOfTensors", "MutableHashTableOfTensorsV2", host=TABLE, ignores=_BY_NODE)
def mutable_table(
    *,
    container: str,
    shared_name: str,
    key_dtype: np.dtype,
    value_dtype: np.dtype,
    value_shape: PartialShape = (),
    node: str,
    store: Store,
) -> Table:
    key, shape = shared_key(node, container, shared_name), _shape(value_shape)
    return _shared(store, key, key_dtype, value_dtype, lambda: MutableTable(key_dtype, value_dtype, shape))


@kernel("MutableDenseHashTable", "MutableDenseHashTableV2", host=TABLE, ignores=_BY_NODE)
def dense_table(
    empty_key: np.ndarray,
    deleted_key: np.ndarray | None = None,
    *,
    container: str,
    shared_name: str,
    value_dtype: np.dtype,
    value_shape: PartialShape,
    initial_num_buckets: int,
    max_load_factor: float,
    node: str,
    store: Store,
) -> Table:
    def create() -> Table:
        return new_dense_table(
            empty_key, deleted_key, value_dtype, value_shape, initial_num_buckets, max_load_factor
        )

    return _shared(store, shared_key(node, container, shared_name), empty_key.dtype, value_dtype, create)


@kernel("LookupTableFind", "LookupTableFindV2", traits=REPEATABLE, host=TABLE)
def find(table_handle: Table, keys: np.ndarray, default_value: np.ndarray) -> np.ndarray:
    return table_handle.find(keys, default_value)


@kernel("LookupTableInsert", "LookupTableInsertV2", host=TABLE)
def insert(table_handle: Table, keys: np.ndarray, values: np.ndarray) -> None:
    table_handle.insert(keys, values)


@kernel("LookupTableRemoveV2", host=TABLE)
def remove(table_handle: Table, keys: np.ndarray) -> None:
    table_handle.remove(keys)


@kernel("LookupTableImport", "LookupTableImportV2", host=TABLE)
def import_(table_handle: Table, keys: np.ndarray, values: np.ndarray) -> None:
    table_handle.replace(keys, values)


@kernel("LookupTableExport", "LookupTableExportV2", host=TABLE)
def export(table_handle: Table, *, Tkeys: np.dtype, Tvalues: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    table_handle.require_types(Tkeys, Tvalues)
    return table_handle.export()


@kernel("LookupTableSize", "LookupTableSizeV2", traits=REPEATABLE, host=TABLE)
def size(table_handle: Table) -> np.ndarray:
    return np.array(len(table_handle), np.int64)


@kernel("InitializeTable", "InitializeTableV2", host=TABLE)
def initialize(table_handle: HashTable, keys: np.ndarray, values: np.ndarray) -> None:
    require_rank(keys, "keys", 1, 1)
    table_handle.replace(keys, values)


def _column(lines: list[bytes], index: int, dtype: np.dtype, delimiter: bytes, offset: int) -> np.ndarray:
    if index == _LINE_NUMBER:
        require(dtype == np.int64, f"line numbers are int64, but the table needs {dtype}")
        return np.arange(len(lines)) + offset
    texts = lines
    if index != _WHOLE_LINE:
        rows = [line.split(delimiter) for line in lines]
        short = next((number for number, row in enumerate(rows, 1) if len(row) <= index), None)
        require(not short, f"line {short} has no column {index} when split at {delimiter!r}")
        texts = [row[index] for row in rows]
    if dtype.kind == "O":
        return object_array(texts)
    require(dtype.kind in "if", f"a table of {dtype} cannot be read from text")
    numbers = parse_numbers(texts, dtype)
    return numbers + offset if dtype == np.int32 else numbers  # TensorFlow offsets no other type


@kernel("InitializeTableFromTextFile", "InitializeTableFromTextFileV2", host=TABLE)
def initialize_from_file(
    table_handle: HashTable,
    filename: np.ndarray,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int,
    delimiter: bytes,
    offset: int,
    store: Store,
) -> None:
    require(len(delimiter) == 1, f"the delimiter {delimiter!r} is not one byte")
    require(one(filename, "filename"), "the vocabulary's file name is empty")
    reader, table = VerbatimLineReader(filename.item(), store.files), table_handle
    lines = list(itertools.islice(reader, 1 if table.entries else vocab_size if vocab_size >= 0 else None))
    if lines and table.entries:
        return
    try:
        require(
            table.value_dtype.kind != "f" or value_index != _WHOLE_LINE, "whole lines are no float values"
        )
        require(len(lines) >= vocab_size, f"vocab_size is {vocab_size}, but there are {len(lines)} lines")
        if b"" in lines:
            raise InvalidArgumentError(f"line {lines.index(b'') + 1} is empty")
        keys = _column(lines, key_index, table.key_dtype, delimiter, offset)
        values = _column(lines, value_index, table.value_dtype, delimiter, offset)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{reader.path}: {error.message}") from None
    require(lines, f"{reader.path} is empty", OutOfRangeError)
    table.replace(keys, values)
