"""An op's Python signature and docstring, derived from its OpDef."""

import inspect
import keyword

from jaxops.schema.opdefs import OpSpec, Port


def python_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def signature(spec: OpSpec) -> inspect.Signature:
    """TensorFlow's order: inputs, required attributes, optional ones, and `name`.

    Attributes that follow from the inputs are left out.
    """
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    attrs = [attr for attr in spec.attrs.values() if attr.name not in spec.inferred_attrs]
    required = [*(port.name for port in spec.inputs), *(attr.name for attr in attrs if attr.required)]
    optional = {attr.name: attr.default for attr in attrs if not attr.required}
    if "name" not in required:
        optional.setdefault("name", None)
    return inspect.Signature(
        [inspect.Parameter(python_name(name), kind) for name in required]
        + [inspect.Parameter(python_name(name), kind, default=value) for name, value in optional.items()]
    )


def _describe(port: Port) -> str:
    dtype = port.dtype or port.type_attr or port.type_list_attr
    return f"{port.name}: {'list of ' if port.is_list else ''}{dtype}"


def docstring(spec: OpSpec) -> str:
    lines = [spec.proto.summary or f"TensorFlow's {spec.name} op.", ""]
    lines.append(f"Inputs: {', '.join(map(_describe, spec.inputs)) or 'none'}")
    lines.append(f"Outputs: {', '.join(map(_describe, spec.outputs)) or 'none'}")
    for attr in spec.attrs.values():
        allowed = f", one of {', '.join(map(repr, attr.allowed))}" if attr.allowed else ""
        lines.append(
            f"{attr.name}: {attr.type}{allowed}{'' if attr.required else f' (default {attr.default!r})'}"
        )
    return "\n".join(lines)
