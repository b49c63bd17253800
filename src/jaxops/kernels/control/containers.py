"""The other variants: optionals, maps and encoded composite tensors."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxops.kernels import Array, Static, Variant, check, kernel, require
from jaxops.kernels.control.tensor_list import shape_of, stacked, static, sum_of, zero_of
from jaxops.kernels.values import blank, widened
from jaxops.schema.dtypes import DType
from jaxops.schema.tensors import PartialShape, compatible, format_shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Optional(Variant):
    """After a branch, whether it has a value is run-time data, and its components may be filler."""

    components: tuple[Any, ...] | None = None
    present: Array = dataclasses.field(default_factory=lambda: np.asarray(False))

    @classmethod
    def of(cls, components: Any) -> "Optional":
        return cls(tuple(components), np.asarray(True))

    def zeros_like(self) -> "Optional":
        return Optional(self.components and tuple(map(zero_of, self.components)), self.present)

    def __add__(self, other: Any) -> "Optional":
        require(isinstance(other, Optional), f"cannot add an optional and a {type(other).__name__}")
        check(self.present == other.present, "cannot add an optional that has a value to one that has none")
        if self.components is None or other.components is None:
            return self
        require(len(self.components) == len(other.components), "the optionals differ in their components")
        return Optional(tuple(map(sum_of, self.components, other.components)), self.present)

    def carried(self) -> "Optional":
        parts = self.components and tuple(
            x.carried() if isinstance(x, Variant) else x for x in self.components
        )
        return Optional(parts, self.present)

    def widened(self, like: Any) -> "Optional":
        if getattr(like, "components", None) is None:
            return self
        if self.components is None:
            return Optional(blank(like.components), self.present)
        return Optional(tuple(map(widened, self.components, like.components)), self.present)


kernel("OptionalNone", light=True)(lambda: Optional())
kernel("OptionalFromValue", light=True)(lambda components: Optional.of(components))


@kernel("OptionalHasValue", light=True)
def has_value(optional: Optional) -> Array:
    return optional.present


@kernel("OptionalGetValue", light=True)
def get_value(
    optional: Optional, *, output_types: tuple[np.dtype, ...], output_shapes: tuple[PartialShape, ...]
) -> list[Any]:
    check(optional.present, "the optional has no value")
    parts = optional.components
    require(parts is not None, "the optional has no value")
    assert parts is not None
    _require_types(parts, output_types)
    for part, shape in zip(parts, output_shapes):
        found = shape_of(part)
        require(compatible(shape, found), f"it holds shape {list(found)}, not {format_shape(shape)}")
    return list(parts)


def _require_types(parts: tuple[Any, ...], types: tuple[np.dtype, ...]) -> None:
    require(len(parts) == len(types), f"it has {len(parts)} components, not {len(types)}")
    for part, dtype in zip(parts, types):
        found = np.dtype(object) if isinstance(part, Variant) else getattr(part, "dtype", dtype)
        require(found in (dtype, jax.dtypes.canonicalize_dtype(dtype)), f"it holds {found}, not {dtype}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Composite(Variant):
    components: tuple[Any, ...]
    metadata: bytes = static()


@kernel("CompositeTensorVariantFromComponents", light=True)
def encode_composite(components: list[Any], *, metadata: bytes) -> Composite:
    return Composite(tuple(components), metadata)


# The metadata is a Python type's description, which TensorFlow also leaves to Python to compare.
@kernel("CompositeTensorVariantToComponents", light=True, ignores=["metadata"])
def decode_composite(encoded: Composite, *, Tcomponents: tuple[np.dtype, ...]) -> list[Any]:
    _require_types(encoded.components, Tcomponents)
    return list(encoded.components)


Key = tuple[str, tuple[int, ...], tuple[Any, ...]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TensorMap(Variant):
    """Its keys are known at trace time."""

    entries: dict[Key, Any]

    def zeros_like(self) -> "TensorMap":
        return TensorMap({})

    def __add__(self, other: Any) -> "TensorMap":
        require(isinstance(other, TensorMap), f"cannot add a map and a {type(other).__name__}")
        keys = self.entries | other.entries
        return TensorMap({key: sum_of(self.entries.get(key), other.entries.get(key)) for key in keys})


def _key(key: np.ndarray) -> Key:
    return key.dtype.name, key.shape, tuple(key.reshape(-1).tolist())


def _present(entries: TensorMap, key: np.ndarray) -> Key:
    require(_key(key) in entries.entries, f"the map has no key {key.tolist()!r}")
    return _key(key)


kernel("EmptyTensorMap", light=True)(lambda: TensorMap({}))


@kernel("TensorMapSize", light=True)
def map_size(input_handle: TensorMap) -> int:
    return len(input_handle.entries)


@kernel("TensorMapInsert", light=True)
def map_insert(input_handle: TensorMap, key: Static, value: Any) -> TensorMap:
    return TensorMap({**input_handle.entries, _key(key): value})


@kernel("TensorMapLookup", light=True)
def map_lookup(input_handle: TensorMap, key: Static) -> Any:
    return input_handle.entries[_present(input_handle, key)]


@kernel("TensorMapHasKey", light=True)
def map_has_key(input_handle: TensorMap, key: Static) -> bool:
    return _key(key) in input_handle.entries


@kernel("TensorMapErase", light=True, ignores=["value_dtype"])
def map_erase(input_handle: TensorMap, key: Static) -> TensorMap:
    gone = _present(input_handle, key)
    return TensorMap({other: value for other, value in input_handle.entries.items() if other != gone})


@kernel("TensorMapStackKeys", light=True)
def map_keys(input_handle: TensorMap, *, key_dtype: DType) -> np.ndarray:
    keys = list(input_handle.entries)
    require(keys, "the map is empty, so its keys have no shape")
    require(all(key[0] == key_dtype.numpy.name for key in keys), f"its keys are not all {key_dtype}")
    return stacked([np.array(items, key_dtype.numpy).reshape(shape) for _, shape, items in keys])
