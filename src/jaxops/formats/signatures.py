"""What a signature takes and gives."""

from typing import Any, Literal, NamedTuple

from jaxops.errors import InvalidArgumentError
from jaxops.schema import dtypes
from jaxops.schema.dtypes import DType
from jaxops.schema.messages import Message
from jaxops.schema.tensors import PartialShape, format_shape, shape_from_proto

_SPARSE_PARTS = ("indices", "values", "dense_shape")


class TensorSpec(NamedTuple):
    """An input or output of a signature. `names` are its tensors in the graph: one, unless it is composite.

    A sparse one is (indices, values, dense_shape). A ragged one is (values, row_splits, ...), with the
    outermost splits first.
    """

    kind: Literal["dense", "sparse", "ragged", "composite"]
    names: tuple[str, ...]
    dtype: DType | None
    shape: PartialShape

    @property
    def name(self) -> str:
        """The tensor's name or, for a composite, its components' names with commas between."""
        return ",".join(self.names)

    def flat_keys(self, key: str) -> list[str]:
        """A name for each of `names`, where arrays cannot be nested."""
        parts = _SPARSE_PARTS if self.kind == "sparse" else range(len(self.names))
        return [key] if self.kind == "dense" else [f"{key}.{part}" for part in parts]

    def flatten(self, key: str, value: Any) -> list[Any]:
        """A value for each of `names`."""
        if self.kind == "dense":
            return [value]
        if hasattr(value, "dense_shape"):
            value = [getattr(value, part) for part in _SPARSE_PARTS]
        elif hasattr(value, "nested_row_splits"):
            value = [value.flat_values, *value.nested_row_splits]
        if not isinstance(value, list | tuple) or len(value) != len(self.names):
            parts = {"sparse": _SPARSE_PARTS, "ragged": ["values", *["row_splits"] * (len(self.names) - 1)]}
            form = ", ".join(parts.get(self.kind, self.names))
            raise InvalidArgumentError(f"the input {key!r} is {self.kind}; give it as the tuple ({form})")
        return list(value)

    def pack(self, values: list[Any]) -> Any:
        return values[0] if self.kind == "dense" else tuple(values)

    def __str__(self) -> str:
        return f"{'' if self.kind == 'dense' else self.kind + ' '}{self.dtype} {format_shape(self.shape)}"


def tensor_spec(info: Message) -> TensorSpec:
    """From a TensorInfo."""
    dtype = dtypes.from_enum(info.dtype) if info.dtype else None
    shape = shape_from_proto(info.tensor_shape) if info.HasField("tensor_shape") else None
    if info.HasField("coo_sparse"):
        names = tuple(getattr(info.coo_sparse, f"{part}_tensor_name") for part in _SPARSE_PARTS)
        return TensorSpec("sparse", names, dtype, shape)
    if not info.HasField("composite_tensor"):
        return TensorSpec("dense", (info.name,), dtype, shape)
    spec = info.composite_tensor.type_spec
    names = tuple(name for part in info.composite_tensor.components for name in tensor_spec(part).names)
    kinds: dict[int, Any] = {spec.SPARSE_TENSOR_SPEC: "sparse", spec.RAGGED_TENSOR_SPEC: "ragged"}
    state = spec.type_state.tuple_value.values
    if spec.type_spec_class in kinds and len(state) >= 2:  # both start with their shape and dtype
        shape, dtype = (
            shape_from_proto(state[0].tensor_shape_value),
            dtypes.from_enum(state[1].tensor_dtype_value),
        )
    return TensorSpec(kinds.get(spec.type_spec_class, "composite"), names, dtype, shape)
