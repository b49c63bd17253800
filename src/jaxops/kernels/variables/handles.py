"""Creating, reading and assigning variables."""

from typing import Any

import numpy as np

from jaxops.errors import NotFoundError, OutOfRangeError
from jaxops.kernels import Array, Cell, CellSpec, NumPyLike, ReadCell, Resource, Store, check, kernel, require
from jaxops.kernels.store import shared_key
from jaxops.kernels.values import boxed
from jaxops.schema.dtypes import DType
from jaxops.schema.opdefs import Attrs
from jaxops.schema.tensors import PartialShape, zeros

# TensorFlow gives this shared name to a variable that is shared with no other.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


def _variable(node: str, attrs: Attrs) -> CellSpec:
    shared_name = "" if attrs["shared_name"] == ANONYMOUS else attrs["shared_name"]
    return CellSpec(
        shared_key(node, attrs["container"], shared_name), "variable", attrs["dtype"], attrs["shape"]
    )


@kernel(
    "VarHandleOp",
    "Variable",
    "VariableV2",
    owns=_variable,
    light=True,
    # `owns` reads the first four.
    ignores=("container", "shared_name", "dtype", "shape", "debug_name", "allowed_devices"),
)
def variable(*, cell: Cell) -> Cell:
    return cell


def require_dtype(variable: Cell, dtype: DType) -> None:
    # With x64 off, a 64-bit value reaches an eager call as 32 bits.
    same = variable.dtype is None or variable.dtype.name.replace("64", "32") == dtype.name.replace("64", "32")
    require(same, f"the variable {variable.name!r} holds {variable.dtype}, not {dtype}")


def require_shape(variable: Cell, value: Array) -> None:
    held, given = list(boxed(variable.value).shape), list(value.shape)
    require(
        held == given, f"the variable {variable.name!r} has shape {held}, but the value has shape {given}"
    )


@kernel("ReadVariableOp", light=True)
def read_variable(resource: ReadCell, *, dtype: DType) -> Any:
    value = resource.value
    require_dtype(resource, dtype)
    return value


@kernel("VarIsInitializedOp", "IsVariableInitialized", light=True)
def is_initialized(resource: ReadCell) -> bool:
    return resource.content is not None


@kernel("VariableShape", light=True)
def variable_shape(input: ReadCell) -> np.ndarray:
    return np.array(boxed(input.value).shape, np.int64)


@kernel("AssignVariableOp", light=True)
def assign_variable(resource: Cell, value: Any, *, dtype: DType, validate_shape: bool) -> None:
    require_dtype(resource, dtype)
    if validate_shape and resource.content is not None:
        require_shape(resource, boxed(value))
    resource.value = value


@kernel("Assign", ignores=["use_locking"], light=True)
def assign(ref: Cell, value: Array, *, validate_shape: bool) -> Cell:
    if validate_shape and ref.content is not None:
        require_shape(ref, value)
    elif validate_shape and ref.shape and None not in ref.shape:
        require(
            ref.shape == value.shape, f"{ref.name!r} has shape {list(ref.shape)}, not {list(value.shape)}"
        )
    ref.value = value
    return ref


@kernel("AssignAdd", "AssignAddVariableOp", ignores=["use_locking"])
def assign_add(resource: Cell, value: Array, *, xp: NumPyLike) -> Cell:
    require_shape(resource, value)
    resource.value = xp.asarray(resource.value + value)
    return resource


@kernel("AssignSub", "AssignSubVariableOp", ignores=["use_locking"])
def assign_sub(resource: Cell, value: Array, *, xp: NumPyLike) -> Cell:
    require_shape(resource, value)
    resource.value = xp.asarray(resource.value - value)
    return resource


@kernel("CountUpTo", "ResourceCountUpTo")
def count_up_to(resource: Cell, *, limit: int, xp: NumPyLike) -> Array:
    before = resource.value
    require(before.ndim == 0, f"the counter must be a scalar, not of shape {list(before.shape)}")
    check(before < limit, "the counter reached its limit of {}", limit, error=OutOfRangeError)
    resource.value = xp.asarray(before + 1)
    return before


@kernel("DestroyResourceOp", host="it ends the life of a resource")
def destroy_resource(resource: Resource, *, ignore_lookup_error: bool, store: Store) -> None:
    if isinstance(resource, Cell):
        existed, resource.value = resource.content is not None, None
    else:
        existed = store.resources.pop(resource.name, None) is not None
        resource.close()
    require(existed or ignore_lookup_error, f"the resource {resource.name!r} does not exist", NotFoundError)


@kernel("DisableCopyOnRead", light=True)
def disable_copy_on_read(resource: ReadCell) -> None:
    """Values are immutable here, so reads never copy in the first place."""


@kernel("TemporaryVariable")
def temporary_variable(*, shape: PartialShape, dtype: DType, var_name: str, node: str) -> Cell:
    dims = [dim for dim in shape or () if dim is not None]
    require(shape == tuple(dims), "a temporary variable needs a complete shape")
    return Cell(var_name or node, dtype, shape, np.broadcast_to(zeros((), dtype.numpy), dims))


@kernel("DestroyTemporaryVariable", light=True)
def destroy_temporary_variable(ref: Cell, *, var_name: str) -> Array:
    exists = ref.name == var_name and ref.content is not None
    require(exists, f"there is no temporary variable {var_name!r}", NotFoundError)
    value, ref.value = ref.value, None
    return value
