"""Turns whatever a kernel raises into an OpError, and tells a refusal of the input from a fault of ours."""

import dis
import re
from collections.abc import Sequence
from typing import Any

import jax

from jaxops import errors
from jaxops.kernels.context import NeedsHost
from jaxops.kernels.symbols import NeedsExactSizes, Sizes, has_symbols
from jaxops.kernels.values import dereferenced

_TRACER_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_OFTEN_FROM_BAD_INPUT = (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError)
_ABOUT_INPUTS = (errors.InvalidArgumentError, errors.OutOfRangeError, errors.UnimplementedError)
_ABOUT_SHAPES = re.compile(
    r"\b(shapes?|reshape|broadcast\w*|dimensions?|axis|axes|rank)\b(?!['(])", re.IGNORECASE
)


class KernelCrash(errors.InternalError, errors.InvalidArgumentError):
    """A kernel tripped over its input, as by indexing past a shape's end, where it should have checked it.

    The input is most often wrong too, so whoever catches InvalidArgumentError still gets this.
    """


def located(error: Exception, node: str | None, op_type: str, inputs: Sequence[Any] = ()) -> errors.OpError:
    """An exception from a kernel as an OpError that names the node."""
    found = _blamed_on_symbols(error, inputs) or _classified(error)
    if found is not error:
        found.__cause__ = error
    if found.op_type is None:
        found.node, found.op_type = node, op_type
    return found


def first_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


def _blamed_on_symbols(error: Exception, inputs: Sequence[Any]) -> NeedsExactSizes | None:
    """With symbolic sizes, a failure says nothing about the input: the exact sizes may well do."""
    if isinstance(error, errors.OpError) and (error.op_type or type(error) not in _ABOUT_INPUTS):
        return None
    tensors = jax.tree.leaves(
        [dereferenced(x) if getattr(x, "content", None) is not None else x for x in inputs]
    )
    shown = [x.entries.tolist() if isinstance(x, Sizes) else list(x.shape) for x in tensors if has_symbols(x)]
    if not shown and not isinstance(error, jax.errors.InconclusiveDimensionOperation):
        return None
    reason = error.message if isinstance(error, errors.OpError) else str(error).partition("\n")[0]
    return NeedsExactSizes(
        f"it cannot be traced with the symbolic sizes {', '.join(map(str, shown))}: {reason}"
    )


def _classified(error: Exception) -> errors.OpError:
    if isinstance(error, errors.OpError):
        return error
    text = " ".join(str(error).split())
    if isinstance(error, _TRACER_ERRORS):
        return NeedsHost("it needs the value of a tensor that is computed at run time")
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text:
        return errors.ResourceExhaustedError(f"out of memory: {error}")
    if not isinstance(error, _OFTEN_FROM_BAD_INPUT):
        return errors.InternalError(f"{type(error).__name__}: {error}")
    if _is_refusal(error):
        return errors.InvalidArgumentError(text)
    return KernelCrash(
        f"the kernel crashed with {type(error).__name__}: {text}. That is a fault in the kernel, "
        "which may have been given an input that it should have refused"
    )


def _is_refusal(error: Exception) -> bool:
    """Whether someone meant it: a `raise` statement, or a complaint of JAX or NumPy about shapes."""
    if isinstance(error, TypeError | ValueError) and _ABOUT_SHAPES.search(str(error)):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is None or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
