"""Finds how large a number that is computed at run time can be, from the nodes that compute it.

    k = Minimum(3 * Sum(Cast(mask)), 12)    ->    k is in [0, 12]
    end = begin + 2                         ->    end - begin is 2, whatever begin is

A size that comes from such a number is bounded by this. The bound is checked at run time all the same, so an
estimate that overflow has made wrong cannot give a wrong result.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from jaxops.ir import Node, Ref
from jaxops.kernels.bounded import Bounded, is_padded, most_of
from jaxops.kernels.context import Context
from jaxops.kernels.symbols import Sizes, is_symbolic, surely_at_most
from jaxops.kernels.traits import MOVES
from jaxops.kernels.values import dereferenced, is_traced
from jaxops.padded import ENCLOSING
from jaxops.schema.tensors import object_array

_FEW = 32  # entries, up to which a tensor has an estimate for each
_DEPTH = 24


@dataclasses.dataclass(frozen=True)
class Estimate:
    low: float = -math.inf
    high: float = math.inf
    # If it is exactly a sum of multiples of unknown numbers: the factor of each, and under None the constant.
    terms: Mapping[Hashable, float] | None = None
    size: Any = None  # if it is a size that the trace knows already: a symbolic one, or a `Bounded` of one

    @classmethod
    def exactly(cls, number: float) -> "Estimate":
        return cls(number, number, {None: number})

    def __add__(self, other: "Estimate") -> "Estimate":
        if self.terms is None or other.terms is None:
            return Estimate(self.low + other.low, self.high + other.high)
        keys = {*self.terms, *other.terms}
        terms = {key: total for key in keys if (total := self.terms.get(key, 0) + other.terms.get(key, 0))}
        if terms.keys() <= {None}:
            return Estimate.exactly(terms.get(None, 0))
        return Estimate(self.low + other.low, self.high + other.high, terms)

    def __mul__(self, other: "Estimate") -> "Estimate":
        ends = [a * b if a and b else 0 for a in (self.low, self.high) for b in (other.low, other.high)]
        fixed, rest = (self, other) if self.low == self.high else (other, self)
        is_linear = fixed.low == fixed.high and rest.terms is not None
        terms = {key: factor * fixed.low for key, factor in (rest.terms or {}).items()} if is_linear else None
        return Estimate(min(ends), max(ends), terms)

    def __neg__(self) -> "Estimate":
        return self * Estimate.exactly(-1)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + -other

    def __or__(self, other: "Estimate") -> "Estimate":
        """Either of the two."""
        return Estimate(min(self.low, other.low), max(self.high, other.high))

    def rounded(self) -> "Estimate":
        return Estimate(float(np.floor(self.low)), float(np.ceil(self.high)))


def _highest(size: Any) -> float:
    """The most that a size can be. Under `jax.export`, symbols have no bounds."""
    if is_symbolic(size) and ENCLOSING.get() is None:
        return 0 if surely_at_most(size, 0) else math.inf
    return most_of(size)


def _quotient(a: Estimate, b: Estimate) -> Estimate:
    return (a * Estimate(1 / b.high, 1 / b.low)).rounded() if b.low > 0 else Estimate()


def _least(a: Estimate, b: Estimate) -> Estimate:
    return Estimate(min(a.low, b.low), min(a.high, b.high))


def _most(a: Estimate, b: Estimate) -> Estimate:
    return Estimate(max(a.low, b.low), max(a.high, b.high))


# For elementwise ops, from the estimates of the inputs.
_ELEMENTWISE: dict[str, Callable[..., Estimate]] = {
    **dict.fromkeys(["Add", "AddV2"], Estimate.__add__),
    **dict.fromkeys(["FloorDiv", "Div", "RealDiv", "TruncateDiv"], _quotient),
    **dict.fromkeys(["Floor", "Ceil", "Round", "Rint"], Estimate.rounded),
    **dict.fromkeys(["Select", "SelectV2"], lambda _, a, b: a | b),
    **dict.fromkeys(["Sigmoid", "Softmax"], lambda _: Estimate(0, 1)),
    "Sub": Estimate.__sub__,
    "Mul": Estimate.__mul__,
    "Neg": Estimate.__neg__,
    "Minimum": _least,
    "Maximum": _most,
    "Abs": lambda a: Estimate(max(a.low, -a.high, 0), max(a.high, -a.low)),
    "Relu": lambda a: _most(a, Estimate.exactly(0)),
    "ClipByValue": lambda a, low, high: _most(_least(a, high), low),
    "FloorMod": lambda _, b: Estimate(0, b.high) if b.low >= 0 else Estimate(),
}


def _below(low: Estimate, end: Estimate) -> Estimate:
    return Estimate(low.low, max(end.high - 1, low.low))


def _a_position(of: Callable[[int], Estimate], count: Callable[[int], float]) -> Estimate:
    return Estimate(0, max(count(0) - 1, 0))


_PICKING = ["TopK", "TopKV2", "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", "ListDiff"]
# For other ops, one estimate for the first result. `of(i)` covers input i, which has `count(i)` elements.
_WHOLE: dict[str, Callable[..., Estimate]] = {
    "Max": lambda of, count: Estimate(high=of(0).high),  # of nothing, it is the type's lowest
    "Min": lambda of, count: Estimate(low=of(0).low),
    "SparseFillEmptyRows": lambda of, count: _below(Estimate.exactly(0), of(2)),
    "SparseReshape": lambda of, count: Estimate(0, of(1).high ** count(1)),
    **dict.fromkeys(["Sum", "Cumsum"], lambda of, count: of(0) * Estimate(0, count(0))),
    **dict.fromkeys(["ArgMax", "ArgMin", "Where"], _a_position),
    **dict.fromkeys(_PICKING, lambda of, count: Estimate(of(0).low, of(0).high)),
    "NonMaxSuppressionV4": lambda of, count: Estimate(0, count(1)),
    **dict.fromkeys(["RandomUniform", "StatelessRandomUniformV2"], lambda of, count: Estimate(0, 1)),
    "Range": lambda of, count: of(0) | of(1),
    "RandomUniformInt": lambda of, count: _below(of(1), of(2)),
    "StatelessRandomUniformInt": lambda of, count: _below(of(2), of(3)),
    "StatelessRandomUniformIntV2": lambda of, count: _below(of(4), of(5)),
}
# The same for each of the other results.
_LATER: dict[int, dict[str, Callable[..., Estimate]]] = {
    1: {
        **dict.fromkeys(_PICKING, _a_position),
        "NonMaxSuppressionV4": lambda of, count: Estimate(0, count(1)),
    },
    2: dict.fromkeys(["UniqueWithCounts", "UniqueWithCountsV2"], lambda of, count: Estimate(0, count(0))),
}


class Estimator:
    """For the tensors of one program, as far as it has been evaluated."""

    def __init__(self, values: Mapping[Ref, Any], context: Context) -> None:
        self._values, self._context = values, context
        self._found: dict[Ref, np.ndarray] = {}

    def whole(self, ref: Ref, depth: int = _DEPTH) -> Estimate:
        """One estimate for all of a tensor's elements."""
        return functools.reduce(Estimate.__or__, self.entries(ref, depth).flat, Estimate(math.inf, -math.inf))

    def entries(self, ref: Ref, depth: int = _DEPTH) -> np.ndarray:
        """An estimate for each element of a small tensor, or else an array of rank 0 with one for all."""
        if ref not in self._found:
            value = dereferenced(self._values[ref])
            found = self._of_value(value)
            if found is None:
                derived = self._of_node(ref, depth - 1) if depth else Estimate()
                found = self._named(np.asarray(derived, object), value)
            self._found[ref] = found
        return self._found[ref]

    def _of_value(self, value: Any) -> np.ndarray | None:
        if type(value) is Bounded and value.array is None:
            each = [dataclasses.replace(value, dims=(dim,), shape=()) for dim in value.dims]
            sizes = [
                Estimate.exactly(one.dims[0])
                if isinstance(one.dims[0], int)
                else Estimate(*one.ranges[0], {(*map(id, one.values), one.dims[0]): 1}, one)
                for one in each
            ]
            return object_array(sizes, value.shape)  # type: ignore[arg-type]
        if isinstance(value, Sizes) and value.is_whole:
            sizes = [
                Estimate(-_highest(-n), _highest(n), {str(n): 1}, n)
                if is_symbolic(n)
                else Estimate.exactly(n)
                for n in value.entries.flat
            ]
            return object_array(sizes, value.shape)
        if (
            not isinstance(value, np.ndarray)
            or value.dtype.kind not in "biuf"
            or not np.isfinite(value).all()
        ):
            return None
        if value.size > _FEW:
            return np.array(Estimate(float(value.min()), float(value.max())), object)
        return object_array(map(Estimate.exactly, value.ravel().tolist()), value.shape)

    def _named(self, found: np.ndarray, value: Any) -> np.ndarray:
        """Within what the type can hold. Each entry that is no known sum becomes an unknown of its own."""
        dtype: Any = getattr(value, "dtype", np.dtype(object))
        limit = Estimate(0, 1) if dtype.kind == "b" else Estimate()
        if dtype.kind in "iu" and dtype.itemsize < 4:
            limit = Estimate(np.iinfo(dtype).min, np.iinfo(dtype).max)
        limit = Estimate(*self._context.ranges.get(id(value), (limit.low, limit.high)))
        is_few = is_traced(value) and not is_symbolic(*value.shape) and value.size <= _FEW
        if not is_few:
            found = np.array(
                functools.reduce(Estimate.__or__, found.flat, Estimate(math.inf, -math.inf)), object
            )
        found = np.broadcast_to(found, value.shape) if is_few else found

        def named(at: int, each: Estimate) -> Estimate:
            if (
                each.low < limit.low or each.high > limit.high
            ):  # nothing is known, or it may have wrapped around
                each = limit
            is_sum = each.terms is not None and dtype.kind in "iu"
            terms: Any = each.terms if is_sum else {(id(value), at): 1} if is_few else None
            return Estimate(each.low, each.high, terms, each.size if is_sum else None)

        return object_array(map(named, range(found.size), found.flat), found.shape)

    def _of_node(self, ref: Ref, depth: int) -> Any:
        node, port = ref
        if node.call is None or port < 0 or any(given not in self._values for given in node.inputs):
            return Estimate()

        def entries(index: int) -> np.ndarray:
            return self.entries(node.inputs[index], depth)

        def count(index: int) -> float:
            value = dereferenced(self._values[node.inputs[index]])
            sizes = [*map(_highest, value.array.shape if is_padded(value) else value.shape)]
            return 0 if 0 in sizes else math.prod(sizes)

        if node.forwards:
            return entries(port)
        if node.op == "Cast":
            is_exact = node.call.input_dtypes[0].numpy.kind in "biu" or node.call.output_dtypes[0].is_inexact
            return entries(0) if is_exact else np.frompyfunc(Estimate.rounded, 1, 1)(entries(0))
        if rule := _ELEMENTWISE.get(node.op):
            given = [entries(index) for index in range(len(node.inputs))]
            if node.op == "Select":  # which broadcasts in its own way
                given[0] = np.array(Estimate(), object)
            return np.frompyfunc(rule, len(given), 1)(*given)
        if rule := (_LATER.get(port, {}) if port else _WHOLE).get(node.op):
            return rule(lambda index: self.whole(node.inputs[index], depth), count)
        types = [each.type_attr for each in node.call.spec.outputs for _ in each.dtypes(node.attrs)]
        is_moved = node.has(MOVES) and types[port] == node.call.kernel.moved_type
        return self._moved(node, port, entries) if is_moved else Estimate()

    def _moved(self, node: Node, port: int, entries: Callable[[int], np.ndarray]) -> Any:
        """The op is run on the numbers of the estimates, which shows where they go."""
        assert node.call is not None
        moved, table = node.call.kernel.moved_inputs(node.attrs), [Estimate.exactly(0)]
        inputs = [dereferenced(self._values[ref]) for ref in node.inputs]
        for index in moved:
            if not is_padded(inputs[index]) and entries(index).shape == inputs[index].shape:
                inputs[index] = np.arange(len(table), len(table) + entries(index).size).reshape(
                    entries(index).shape
                )
            else:
                inputs[index] = None
            table += entries(index).flat
        if all(isinstance(value, np.ndarray) for value in inputs) and node.call.kernel.numpy_capable:
            places = node.call.on_numbers(self._context, inputs)[port]
            if np.size(places) <= _FEW:
                return object_array((table[number] for number in np.ravel(places)), np.shape(places))
        return functools.reduce(Estimate.__or__, table)
