"""Python's operators on a tensor of a graph."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from jaxops.errors import InvalidArgumentError
from jaxops.schema import dtypes
from jaxops.schema.dtypes import DType
from jaxops.schema.tensors import PartialShape

if TYPE_CHECKING:
    from jaxops.graph.op import Op
    from jaxops.graph.output import Output
    from jaxops.graph.scope import Scope

_Binary = Callable[[Any, Any], "Output"]


def _binary(choose: str | Callable[[Any, Any], str]) -> tuple[_Binary, _Binary]:
    """An operator and its reflection. `choose` is the op, or picks it from the two operands."""

    def forward(self: "Operators", other: Any) -> "Output":
        return self._apply(choose if isinstance(choose, str) else choose(self, other), [self, other])

    def reflected(self: "Operators", other: Any) -> "Output":
        return self._apply(choose if isinstance(choose, str) else choose(self, other), [other, self])

    return forward, reflected


def _product(tensor: "Operators", other: Any) -> str:
    shape = other.shape if isinstance(other, Operators) else np.shape(other)
    return "MatMul" if len(tensor.shape or ()) == 2 == len(shape or ()) else "BatchMatMulV2"


def _bitwise(name: str, logical: str) -> Callable[[Any, Any], str]:
    return lambda tensor, _: logical if tensor.dtype is dtypes.bool_ else name


class Operators:
    __array_ufunc__ = None  # so that `array + tensor` comes here

    @property
    def _output(self) -> "Output":
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        return self._output.dtype

    @property
    def shape(self) -> PartialShape:
        """What is known before the graph runs: a tuple with None for unknown sizes, or None."""
        from jaxops.graph.shapes import shape_of

        return shape_of(self._output)

    def _scope_for(self, inputs: list[Any], scope: "Scope | None") -> "Scope":
        from jaxops.graph.scope import scope_for

        return scope_for([self, *inputs], scope)

    def _node(self, op: str, inputs: list[Any], scope: "Scope | None" = None, **attrs: Any) -> "Op":
        return self._scope_for(inputs, scope)._add(op, inputs, attrs)

    def _apply(self, op: str, inputs: list[Any], scope: "Scope | None" = None, **attrs: Any) -> "Output":
        return self._scope_for(inputs, scope)._add(op, inputs, attrs).output()

    __add__, __radd__ = _binary(lambda tensor, _: "Add" if tensor.dtype is dtypes.string else "AddV2")
    __sub__, __rsub__ = _binary("Sub")
    __mul__, __rmul__ = _binary("Mul")
    __floordiv__, __rfloordiv__ = _binary("FloorDiv")
    __mod__, __rmod__ = _binary("FloorMod")
    __pow__, __rpow__ = _binary("Pow")
    __matmul__, __rmatmul__ = _binary(_product)
    __and__, __rand__ = _binary(_bitwise("BitwiseAnd", "LogicalAnd"))
    __or__, __ror__ = _binary(_bitwise("BitwiseOr", "LogicalOr"))
    __xor__, __rxor__ = _binary(_bitwise("BitwiseXor", "NotEqual"))
    __lt__ = _binary("Less")[0]
    __le__ = _binary("LessEqual")[0]
    __gt__ = _binary("Greater")[0]
    __ge__ = _binary("GreaterEqual")[0]

    def __truediv__(self, other: Any) -> "Output":
        return self._divided([self, other])

    def __rtruediv__(self, other: Any) -> "Output":
        return self._divided([other, self])

    def _divided(self, operands: list[Any]) -> "Output":
        """Integers are divided as floats, as in TensorFlow."""
        scope, own = self._scope_for(operands, None), self.dtype
        with scope._atomic():
            if own.numpy.kind in "iu":
                dtype = dtypes.float32 if own.numpy.itemsize < 4 else dtypes.float64
                operands = [
                    self._apply("Cast", [x], scope, SrcT=own, DstT=dtype) if isinstance(x, Operators) else x
                    for x in operands
                ]
            return self._apply("RealDiv", operands, scope)

    def __neg__(self) -> "Output":
        return self._apply("Neg", [self])

    def __abs__(self) -> "Output":
        if self.dtype.numpy.kind == "c":
            return self._apply("ComplexAbs", [self], Tout=np.finfo(self.dtype.numpy).dtype)
        return self._apply("Abs", [self])

    def __invert__(self) -> "Output":
        return self._apply("LogicalNot" if self.dtype is dtypes.bool_ else "Invert", [self])

    def __getitem__(self, index: Any) -> "Output":
        return self._sliced(index if isinstance(index, tuple) else (index,), None)

    def __iter__(self) -> NoReturn:
        raise TypeError("a tensor of a graph cannot be iterated; use .unstack(), or an Op's .outputs")

    def _sliced(self, indexers: tuple[Any, ...], scope: "Scope | None") -> "Output":
        masks = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0)
        rows: list[tuple[Any, Any, Any]] = []
        with self._scope_for([], scope)._atomic():
            for position, index in enumerate(indexers):
                if isinstance(index, slice):
                    bounds = (index.start, 0), (index.stop, 0), (index.step, 1)
                    begin, end, step = (_scalar(absent if x is None else x) for x, absent in bounds)
                    rows.append((begin, end, step))
                    flags = [name for name, (x, _) in zip(("begin", "end"), bounds) if x is None]
                elif index is None or index is Ellipsis:
                    rows.append((0, 0, 1))
                    flags = ["new_axis" if index is None else "ellipsis"]
                else:
                    rows.append((index := _scalar(index), index + 1, 1))
                    flags = ["shrink_axis"]
                for flag in flags:
                    masks[flag] |= 1 << position
            columns = [[row[column] for row in rows] for column in range(3)]
            attrs = {f"{name}_mask": mask for name, mask in masks.items()}
            return self._apply("StridedSlice", [self, *columns], scope, **attrs)


def _scalar(index: Any) -> Any:
    if isinstance(index, Operators):
        if index.dtype.numpy.kind == "i" and not index.shape:
            return index
    elif not isinstance(index, bool | np.bool_) and not np.ndim(index) and hasattr(index, "__index__"):
        return operator.index(index)
    raise InvalidArgumentError(
        f"an index is an integer, a slice, ... or None, not {index!r}; see .gather() and .boolean_mask()"
    )
