"""Applies a node to many elements of a dataset in one call of its NumPy kernel, where its op allows."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops.caches import BoundedCache
from jaxops.errors import OpError
from jaxops.executor.datasets.rows import Grouped, Groups, Rows, grouped_by, parts_of, row_of
from jaxops.formats.ragged import splits_of
from jaxops.ir import Node
from jaxops.kernels.binder import Call
from jaxops.kernels.context import Context, current
from jaxops.kernels.data.elements import as_tensor, kept
from jaxops.kernels.registry import Role
from jaxops.kernels.traits import ELEMENTWISE, ITEMWISE, KEEPS_SHAPE, MOVES, REDUCES, RESHAPES, Trait
from jaxops.schema import dtypes
from jaxops.schema.tensors import object_array

Apply = Callable[[list[Any]], list[Any]]
Rule = Callable[[Node, list[Any], Apply], list[Any] | None]

_ROWS_WORTH_A_GROUP = 3
_REMEMBERED, _SMALL = 512, 512  # results of each node, and the elements in a tensor of one


def _only_first(inputs: list[Any]) -> bool:
    return not any(isinstance(value, Rows) for value in inputs[1:])


def _broadcasting(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    rank = max(value.array.ndim if isinstance(value, Rows) else value.ndim + 1 for value in inputs)
    arrays = [
        np.expand_dims(x.array, tuple(range(1, 1 + rank - x.array.ndim))) if isinstance(x, Rows) else x
        for x in inputs
    ]
    (result,) = apply(arrays)
    return [Rows(result)] if result.ndim == rank else None


def _itemwise(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    return list(map(Rows, apply([inputs[0].array, *inputs[1:]]))) if _only_first(inputs) else None


def _lookup(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    table, keys, default = inputs
    fits = _only_first([keys, table, default]) and not default.ndim
    return list(map(Rows, apply([table, keys.array, default]))) if fits else None


def _of_shape(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    return apply([row_of(value, 0) for value in inputs])


def _reshaping(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    if not _only_first(inputs):
        return None
    (first,) = apply([row_of(value, 0) for value in inputs])
    return [Rows(inputs[0].array.reshape(len(inputs[0].array), *np.shape(first)))]


def _small(values: list[Any]) -> bool:
    return all(type(x) is np.ndarray and x.size <= _SMALL and not x.dtype.hasobject for x in values)


def _remembering(call: Call) -> Callable[[Context, list[Any]], list[Any]]:
    """For what the rows of a group share, such as the indices of five words, which recurs in every run."""
    known = BoundedCache[Any, list[Any]](_REMEMBERED)

    def outputs_of(context: Context, inputs: list[Any]) -> list[Any]:
        key = _small(inputs) and tuple([(x.shape, x.tobytes()) for x in inputs])
        if not key or (outputs := known.get(key)) is None:
            outputs = call(context, inputs, True)
            if key and _small(outputs):
                known.put(key, kept(outputs))
        return outputs

    return outputs_of


@functools.lru_cache(128)
def _on_numbers(call: Call) -> Callable[[Context, list[Any]], list[Any]]:
    return _remembering(
        Call(call.kernel, {**call.attrs, str(call.kernel.moved_type): dtypes.int64}, call.name)
    )


def _moving(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    """An op that only moves the items of its first input shows on their numbers where they go."""
    assert node.call is not None
    if not _only_first(inputs) or node.call.input_dtypes[0].numpy != inputs[0].array.dtype:
        return None
    array = inputs[0].array
    own = np.arange(1, 1 + array[0, ...].size).reshape(array.shape[1:])
    numbers = [np.asarray(place) for place in _on_numbers(node.call)(current(), [own, *inputs[1:]])]
    if any(np.count_nonzero(place) < place.size for place in numbers):
        return None  # it adds zeros of its own
    flat = array.reshape(len(array), -1)
    if len(numbers) == 1 and numbers[0].tobytes() == own.tobytes():
        return [Rows(flat.reshape(len(array), *numbers[0].shape))]  # as a slice of all
    return [Rows(flat[:, place - 1]) for place in numbers]


def _reducing(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    if not _only_first(inputs):
        return None
    apply([row_of(value, 0) for value in inputs])  # for its checks
    return list(map(Rows, apply([inputs[0].array, np.asarray(inputs[1] + (inputs[1] >= 0))])))


def _all_as_rows(inputs: list[Any]) -> list[np.ndarray]:
    count = next(len(value.array) for value in inputs if isinstance(value, Rows))
    return [x.array if isinstance(x, Rows) else np.broadcast_to(x, (count, *np.shape(x))) for x in inputs]


def _joining(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    if isinstance(inputs[-1], Rows):
        return None
    apply([row_of(value, 0) for value in inputs])  # for its checks
    axis = inputs[-1].item()
    return [Rows(np.concatenate(_all_as_rows(inputs[:-1]), axis + (axis >= 0)))]


def _splitting(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    """Lines with the same number of words share the indices and the shape of their sparse result."""
    if not _only_first(inputs) or inputs[0].array.shape[1:] != (1,):
        return None
    indices, words, _ = apply([inputs[0].array.ravel(), inputs[1]])
    lengths = np.bincount(indices[:, 0], minlength=len(inputs[0].array))
    starts, found, parts = splits_of(lengths), grouped_by(lengths.tolist()), []
    longest = np.arange(max(found))[:, None] * np.array([0, 1])  # the indices of the longest line
    for length, rows in found.items():
        own = words.take(starts.take(rows)[:, None] + longest[:length, 1])
        parts.append((longest[:length], own[0] if len(rows) == 1 else Rows(own), np.array([1, length])))
    groups = list(found.values())
    return [Grouped(groups, column) for column in zip(*parts)]


def _packing(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    apply([row_of(value, 0) for value in inputs])  # for its checks
    axis = node.attrs["axis"]
    return [Rows(np.stack(_all_as_rows(inputs), axis + (axis >= 0)))]


def _parsing_batches(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    records = inputs[0].array
    if records.ndim != 2 or inputs[1].size or len(node.dtypes) != len(node.attrs["dense_shapes"]):
        return None
    outputs = apply([records.ravel(), *inputs[1:]])
    return [Rows(output.reshape(*records.shape, *output.shape[1:])) for output in outputs]


def _parsing(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    padded = any(shape is None or None in shape for shape in node.attrs["dense_shapes"])
    if padded or not _only_first(inputs):
        return None
    if inputs[0].array.ndim != 1:
        return _parsing_batches(node, inputs, apply)
    count, outputs = len(inputs[0].array), apply([inputs[0].array, *inputs[1:]])
    sparse, ragged = node.attrs["num_sparse"], len(node.attrs["ragged_value_types"])
    results = list(map(Rows, outputs))

    def cut(array: np.ndarray, bounds: np.ndarray) -> Rows:
        return Rows([array[start:stop] for start, stop in itertools.pairwise(bounds.tolist())])

    for at in range(sparse):
        bounds = outputs[at][:, 0].searchsorted(np.arange(count + 1))
        results[at], results[at + sparse] = cut(outputs[at][:, 1:], bounds), cut(outputs[at + sparse], bounds)
        results[at + 2 * sparse] = Rows(np.diff(bounds)[:, None])
    for at in range(len(outputs) - 2 * ragged, len(outputs) - ragged):
        bounds = outputs[at + ragged]
        results[at], results[at + ragged] = cut(outputs[at], bounds), bounds[:0]
    return results


def _serializing(node: Node, inputs: list[Any], apply: Apply) -> list[Any] | None:
    """This is how a sparse tensor leaves a dataset's function."""
    from jaxops.kernels.sparse.storing import Wrapped

    if node.attrs["out_type"] is not dtypes.variant or not all(isinstance(value, Rows) for value in inputs):
        return None
    rows = list(zip(*(value.items for value in inputs)))
    if {tuple(map(np.ndim, row)) for row in rows} != {(2, 1, 1)}:
        return None
    return [Rows(object_array(map(Wrapped, itertools.chain.from_iterable(rows)), (len(rows), 3)))]


# An op takes the rule under its name, or else the first for whose traits it qualifies.
_BY_NAME: dict[str, Rule] = {
    "Pack": _packing,
    "ConcatV2": _joining,
    "LookupTableFindV2": _lookup,
    "ParseExampleV2": _parsing,
    "StringSplit": _splitting,
    "StringSplitV2": _splitting,
}
_BY_TRAITS: dict[Trait, Rule] = {
    ELEMENTWISE: _broadcasting,
    ITEMWISE: _itemwise,
    RESHAPES: _reshaping,
    MOVES: _moving,
    REDUCES: _reducing,
}


def _rule(node: Node) -> Rule | None:
    if node.call is None or node.op in _BY_NAME:
        return _BY_NAME.get(node.op)
    for traits, rule in _BY_TRAITS.items():
        if node.has(traits):
            return rule if rule is not _moving or _moves_only_first(node.call) else None
    return _of_shape if reads_only_shapes(node) else None


def reads_only_shapes(node: Node) -> bool:
    return node.call is not None and all(given.role is Role.SHAPED for given in node.call.inputs)


def _moves_only_first(call: Call) -> bool:
    return not call.host and call.kernel.moved_inputs(call.attrs) == [0]


def has_rule(node: Node) -> bool:
    return _rule(node) is not None or node.forwards or node.constant or not node.inputs


def vectorised(node: Node) -> Callable[[Context, list[Any], int], list[Any]]:
    """A function from a node's inputs, of which some may be Rows, and the number of rows to its outputs."""
    call, rule = node.call, _rule(node)
    assert call is not None
    forwards = node.has(RESHAPES | KEEPS_SHAPE) or (node.forwards and "shape" not in node.attrs)
    of_shared = _remembering(call)

    def in_groups(context: Context, inputs: list[Any], groups: Groups) -> list[Any]:
        results = [
            outputs_of(context, parts, len(rows))
            if any(isinstance(part, Rows) for part in parts)
            else of_shared(context, parts)
            for rows, *parts in zip(groups, *(parts_of(value, groups) for value in inputs))
        ]
        return [Grouped(groups, parts) for parts in zip(*results)]

    def outputs_of(context: Context, inputs: list[Any], count: int) -> list[Any]:
        varying = [x for x in inputs if isinstance(x, Rows)]
        if not varying:
            return call(context, inputs, True)
        apply = functools.partial(call, context, fold=True)
        if forwards:
            return inputs
        if node.op == "SerializeSparse" and (outputs := _serializing(node, inputs, apply)):
            return outputs
        if groups := next((x.groups for x in varying if isinstance(x, Grouped)), None):
            return in_groups(context, inputs, groups)
        if rule and not all(x.is_even for x in varying):
            groups = list(grouped_by(zip(*(x.shapes for x in varying if not x.is_even))).values())
            if len(groups) * _ROWS_WORTH_A_GROUP <= count:
                return in_groups(context, inputs, groups)
        elif rule and (rule is _of_shape or not any(x.is_large for x in varying)):
            with contextlib.suppress(OpError):  # a row at a time may do, or else says which fails
                if (outputs := rule(node, inputs, apply)) is not None:
                    return outputs
        columns = [map(as_tensor, x.items) if isinstance(x, Rows) else [x] * count for x in inputs]
        return list(map(Rows, zip(*map(apply, map(list, zip(*columns))))))

    return outputs_of
