"""An op's Python signature and docstring, derived from its OpDef."""

import inspect
import keyword
import re

from jaxops.schema.opdefs import Attr, OpSpec, Port

_RESERVED_IN_RUST = ("const", "mod", "where")

# Old names in `jaxops.ops`, and the current ones.
DEPRECATED_ALIASES = {
    f"{old}{badge}": new
    for old, new in {
        **{"Multiply": "Mul", "Subtract": "Sub", "RandomNormal": "RandomStandardNormal"},
        **{"multiply": "mul", "subtract": "sub", "random_normal": "random_standard_normal"},
    }.items()
    for badge in ("", "Deprecated")
}


def python_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def function_names(op: str) -> list[str]:
    """The names of an op's function: `conv2_d` and `top_kv2` as in TensorFlow's Rust API, then `conv2d`."""
    plain = re.sub(r"(?<=[^A-Z])(?=[A-Z])", "_", op).lower()
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z]|V\d)", "_", op).lower()
    usual = re.sub(r"(?<=[a-z])(?=\dd(_|$))", "_", words)  # max_pool_3d, beside max_pool3d
    names = [f"{name}_" if name in _RESERVED_IN_RUST else name for name in (plain, words, usual)]
    return [*dict.fromkeys(map(python_name, [*names, plain]))]


def signature(spec: OpSpec) -> inspect.Signature:
    """TensorFlow's order: inputs, required attributes, optional ones, and `name`.

    Attributes that follow from the inputs are left out.
    """
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    attrs = settable_attrs(spec)
    required = [*(port.name for port in spec.inputs), *(attr.name for attr in attrs if attr.required)]
    optional = {attr.name: attr.default for attr in attrs if not attr.required}
    if "name" not in required:
        optional.setdefault("name", None)
    return inspect.Signature(
        [inspect.Parameter(python_name(name), kind) for name in required]
        + [inspect.Parameter(python_name(name), kind, default=value) for name, value in optional.items()]
    )


def describe_port(port: Port) -> str:
    dtype = port.dtype or port.type_attr or port.type_list_attr
    return f"{port.name}: {'list of ' if port.is_list else ''}{dtype}"


def describe_attr(attr: Attr) -> str:
    allowed = f", one of {', '.join(map(repr, attr.allowed))}" if attr.allowed else ""
    return f"{attr.name}: {attr.type}{allowed}{'' if attr.required else f' (default {attr.default!r})'}"


def docstring(spec: OpSpec) -> str:
    lines = [spec.proto.summary or f"TensorFlow's {spec.name} op.", ""]
    lines.append(f"Inputs: {', '.join(map(describe_port, spec.inputs)) or 'none'}")
    lines.append(f"Outputs: {', '.join(map(describe_port, spec.outputs)) or 'none'}")
    lines += map(describe_attr, spec.attrs.values())
    return "\n".join(lines)


def settable_attrs(spec: OpSpec) -> list[Attr]:
    """The attributes that do not follow from the inputs."""
    return [attr for attr in spec.attrs.values() if attr.name not in spec.inferred_attrs]
