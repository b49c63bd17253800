"""Variables, and random numbers, whose key is one more variable."""

from typing import Any

from jaxops.port.rules import array
from jaxops.port.rules.table import rule
from jaxops.port.syntax import Expr, call, code
from jaxops.port.values import Handle, Value, require, type_of
from jaxops.schema.dtypes import DType

# The arguments that come before the shape, by op.
DRAWS = {
    "RandomUniform": ("uniform", ()),
    "RandomStandardNormal": ("normal", ()),
    "TruncatedNormal": ("truncated_normal", (-2, 2)),
}


@rule("VarHandleOp", "Variable", "VariableV2")
def handle(*, t: Any) -> Handle:
    return Handle(t.node.call.owned.name)


@rule("ReadVariableOp")
def read(resource: Handle, *, t: Any) -> Value:
    return t.read(resource)


@rule("VariableShape")
def variable_shape(resource: Handle, *, out_type: DType, t: Any) -> Value:
    return array.shape(t.read(resource), out_type=out_type)


@rule("ResourceGather")
def gather(resource: Handle, indices: Value, *, batch_dims: int, t: Any) -> Expr:
    return array.gather(t.read(resource), indices, batch_dims=batch_dims)


@rule("Assign", "AssignVariableOp")
def assign(resource: Handle, value: Value, *, t: Any) -> Handle:
    return t.write(resource, value)


def _update(template: str, *ops: str) -> None:
    """Register ops that give a variable, `_0`, a new value from their other inputs."""

    def update(resource: Handle, *inputs: Value, t: Any) -> Handle:
        return t.write(resource, code(template, t.read(resource), *(value.number for value in inputs)))

    rule(*ops)(update)


_update("_0 + _1", "AssignAdd", "AssignAddVariableOp")
_update("_0 - _1", "AssignSub", "AssignSubVariableOp")
_update("_0 - _1 * _2", "ApplyGradientDescent", "ResourceApplyGradientDescent")
for _op, _method in {"Update": "set", "Add": "add", "Sub": "subtract", "Min": "min", "Max": "max"}.items():
    _update(f"_0.at[_1].{_method}(_2)", f"Scatter{_op}", f"ResourceScatter{_op}")


@rule(*DRAWS)
def draw(shape: Value, *, dtype: DType, t: Any) -> Expr:
    function, bounds = DRAWS[t.node.op]
    require(shape.is_static)
    return call(f"random.{function}", t.key(), *bounds, shape.as_tuple, type_of(dtype))
