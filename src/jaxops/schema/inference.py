"""The type and length attributes that follow from the values given to an op, for builders and raw_ops."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxops.errors import InvalidArgumentError
from jaxops.schema import dtypes, tensors
from jaxops.schema.dtypes import DType
from jaxops.schema.opdefs import Attrs, OpSpec


def infer_attrs(
    spec: OpSpec, inputs: Sequence[Any], attrs: Attrs, firm_dtype: Callable[[Any], DType | None]
) -> tuple[list[Any], dict[str, Any]]:
    """The flat inputs and complete attributes of a call that gives one value or list per input port.

    `firm_dtype` gives the type of a value that cannot be converted (a graph's Output, a JAX array), and
    None for others. Those decide a type attribute first, then NumPy values, then Python values.
    """
    given = dict(attrs)
    flat: list[Any] = []
    sharing: dict[str, list[Any]] = {}
    for port, value in zip(spec.inputs, inputs, strict=True):
        if port.is_list and not isinstance(value, list | tuple):
            raise InvalidArgumentError(f"input {port.name!r} takes a list, got {type(value).__name__}")
        items = list(value) if port.is_list else [value]
        flat += items
        if port.number_attr:
            given.setdefault(port.number_attr, len(items))
        if port.type_attr:
            sharing.setdefault(port.type_attr, []).extend(items)
        elif port.type_list_attr and port.type_list_attr not in given:
            given[port.type_list_attr] = [firm_dtype(item) or _loose_dtype(item) for item in items]
    for name, items in sharing.items():
        if name not in given and items:
            given[name] = _shared_dtype(spec, name, items, firm_dtype)
    complete = spec.coerce_attrs(given)
    for port, value in zip(spec.inputs, inputs):
        if port.is_list and len(value) != (count := len(port.dtypes(complete))):
            raise InvalidArgumentError(f"input {port.name!r} has {len(value)} tensors, expected {count}")
    return flat, complete


def _loose_dtype(value: Any) -> DType:
    try:
        return tensors.default_dtype(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"an input is not a tensor: {error}") from None


def _shared_dtype(
    spec: OpSpec, name: str, items: list[Any], firm_dtype: Callable[[Any], DType | None]
) -> DType:
    attr = spec.attrs[name]
    firm = next(filter(None, map(firm_dtype, items)), None)
    typed = firm or next((_loose_dtype(item) for item in items if hasattr(item, "dtype")), None)
    if typed:
        if attr.allowed and typed not in attr.allowed:
            # Plain integers hold the quantised types, and with x64 off 32 bits stand for 64.
            stand_ins = (f"q{typed}", typed.name.replace("32", "64"))
            return next((dtype for dtype in attr.allowed if dtype.name in stand_ins), typed)
        return typed
    found = [_loose_dtype(item) for item in items]
    dtype = next((d for d in found if d.is_inexact), None) or max(found, key=lambda d: d.is_wide)
    preferred = () if attr.required else (attr.default,)
    if not attr.allowed or (dtype in attr.allowed and not preferred):
        return dtype
    for candidate in (*preferred, dtype, dtypes.int32, dtypes.int64, dtypes.float32, *attr.allowed):
        same_kind = candidate.is_inexact == dtype.is_inexact or dtype not in attr.allowed
        if candidate in attr.allowed and same_kind and all(_fits(item, candidate) for item in items):
            return candidate
    return dtype


def _fits(value: Any, dtype: DType) -> bool:
    try:
        tensors.to_array(value, dtype)
    except TypeError:
        return False
    return True
