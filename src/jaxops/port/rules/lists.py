"""TensorLists and TensorArrays, as arrays of rows. A TensorArray's rows travel along its flow."""

import dataclasses
from typing import Any

from jaxops.port.rules.table import rule
from jaxops.port.sizes import combine
from jaxops.port.syntax import Expr, call, code, index
from jaxops.port.values import Items, NoRule, Value, dimension, of_sizes, require, type_of
from jaxops.schema import dtypes
from jaxops.schema.dtypes import DType

# The positions of the list, the index and the item among an op's inputs.
READS = {"TensorListGetItem": (0, 1), "TensorArrayReadV3": (2, 1)}
WRITES = {"TensorListSetItem": (0, 1, 2), "TensorArrayWriteV3": (3, 1, 2), "TensorListPushBack": (0, None, 1)}


_RAGGED = "the items of its list differ in shape"


def rows_of(items: Any) -> Expr:
    if not isinstance(items, Items) or items.rows is None:
        raise NoRule("it reads a list that nothing has written")
    return items.rows


def _is_all(indices: Value, items: Items, t: Any) -> bool:
    """Whether these indices count through the list."""
    if indices.known is not None:
        return indices.ints == tuple(range(len(indices.ints))) and t.same_size(
            len(indices.ints), items.length
        )
    made = t.definition(indices.expr or indices.array)
    is_range = made.kind == "call" and made.args[0].head == "arange" and len(made.args) == 3
    return is_range and t.same_size(made.args[1], items.length)


@rule("TensorListReserve")
def reserve(_: Value, count: Value, *, element_dtype: DType) -> Items:
    return Items(element_dtype, count.size)


@rule("EmptyTensorList")
def empty(*_: Value, element_dtype: DType) -> Items:
    return Items(element_dtype, 0, grows=True)


@rule("TensorArrayV3")
def create(size: Value, *, dtype: DType, dynamic_size: bool) -> list[Any]:
    return [None, Items(dtype, size.size, grows=dynamic_size)]


@rule("TensorListFromTensor")
def from_tensor(tensor: Value, _: Any = None) -> Items:
    return Items(tensor.dtype, dimension(tensor, 0), tensor.array, row=tensor.shape and tensor.shape[1:])


@rule("TensorArrayScatterV3")
def scatter(_: None, indices: Value, value: Value, items: Items, *, t: Any) -> Items:
    whole = from_tensor(value)
    fills = items.rows is None and _is_all(indices, whole, t)
    require(fills and t.same_size(items.length, whole.length), "it fills only a part of a TensorArray")
    return whole


@rule("TensorListStack")
def stack(items: Items, _: Value, *, t: Any) -> Value:
    return Value(items.dtype, t.shapes.of((t.node, 0)), rows_of(items))


@rule("TensorArrayGatherV3")
def gather(_: None, indices: Value, items: Items, *, t: Any) -> Expr:
    return rows_of(items) if _is_all(indices, items, t) else index(rows_of(items), indices)


rule("TensorListGather")(lambda items, indices, _, *, t: gather(None, indices, items, t=t))


@rule("TensorListLength", "TensorArraySizeV3")
def length(*inputs: Any) -> Value:
    require(isinstance(inputs[-1], Items), "it measures the gradient of a TensorArray")
    return of_sizes(dtypes.int32, inputs[-1].length)


@rule(*READS)
def read(*inputs: Any, t: Any) -> Expr:
    items, position = (inputs[at] for at in READS[t.node.op])
    return index(rows_of(items), position.number)


@rule("TensorListSetItem", "TensorArrayWriteV3")
def write(*inputs: Any, t: Any, resize_if_index_out_of_bounds: bool = False) -> Items:
    items, position, item = (inputs[at or 0] for at in WRITES[t.node.op])
    require(isinstance(items, Items) and isinstance(item, Value), "it writes to a nested list or a gradient")
    require(not items.grows and not resize_if_index_out_of_bounds, "its list grows as the data demands")
    require(items.row in (None, item.shape), _RAGGED)
    rows = items.rows or t.let(
        code("jnp.zeros((_0, *_1.shape), _2)", items.length, item, type_of(item.dtype))
    )
    return dataclasses.replace(
        items, row=item.shape, rows=t.let(code("_0.at[_1].set(_2)", rows, position.number, item))
    )


@rule("TensorListConcatV2")
def concat(items: Items, *_: Value, t: Any) -> list[Expr]:
    require(not t.users[t.node, 1], "the lengths of its items are used")
    return [code("_0.reshape(-1, *_0.shape[2:])", t.let(rows_of(items)))]


@rule("TensorListPopBack")
def pop(items: Items, _: Value) -> list[Any]:
    rows = rows_of(items)
    return [Items(items.dtype, combine("Sub", items.length, 1), code("_0[:-1]", rows)), code("_0[-1]", rows)]


@rule("TensorListPushBack")
def push(items: Items, item: Value, *, t: Any) -> Items:
    require(isinstance(item, Value) and (items.rows or items.length == 0), "it pushes onto an unwritten list")
    require(items.row in (None, item.shape), _RAGGED)
    row = code("_0[None]", item)
    rows = t.let(call("jnp.concatenate", [items.rows, row]) if items.rows else row)
    return Items(items.dtype, combine("Add", items.length, 1), rows, items.grows, item.shape)
