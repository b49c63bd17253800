"""What flows along a graph's edges.

A tensor is a NumPy array when it is known at trace time, and a JAX array when it is run-time data.
One that is known but for some symbolic sizes is a `Sizes`, which `to_device` makes into a JAX array.
A scalar of type resource or variant is a Python object: a `Resource` or a `Variant`.
"""

import functools
import itertools
import threading
import warnings
from types import ModuleType
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxops.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from jaxops.kernels.context import CURRENT, NeedsHost
from jaxops.kernels.symbols import NeedsExactSizes, Sizes
from jaxops.kernels.undo import UndoLog
from jaxops.schema import tensors
from jaxops.schema.dtypes import DType

Array = np.ndarray | jax.Array  # a tracer is a JAX array too
Operand = Array | np.generic | float  # or a single number

# Fills the unused end of a list of indices that was padded to a static length. It selects no row.
PADDING_INDEX = -(2**31)

_serials = itertools.count()


class Resource:
    """Something that ops share by handle: a variable, a table, a queue."""

    name = ""

    def close(self) -> None:
        """Release files and threads, and wake whoever waits. Called when the session closes."""

    def snapshot(self) -> "Snapshot | Self":
        """What it holds now, if a compiled program can take that. Otherwise the resource itself."""
        return self


class Variant:
    """An immutable value of type variant.

    One that can live in a compiled program is registered as a pytree and, where two values of different
    structure may meet in a branch or loop, overrides `widened`.
    """

    def zeros_like(self) -> "Variant":
        raise InvalidArgumentError(f"a {type(self).__name__} has no zero")

    def __add__(self, other: Any) -> "Variant":
        raise InvalidArgumentError(f"a {type(self).__name__} cannot be added")

    def widened(self, like: Any) -> "Self | Variant":
        """This value, in a structure that can also hold `like`, of which only shapes may be used."""
        return self

    def as_data(self) -> Any:
        """This value as an array, if it only stands for one."""
        return self

    def holding(self, value: Any) -> Any:
        """A plain tensor, in a structure that can also hold this value."""
        return value

    def carried(self) -> "Variant":
        """This value in the structure in which a loop carries it."""
        return self

    def for_loop(self, after: Any, trips: int | None) -> tuple["Variant", "Variant"]:
        """This value entering and leaving a loop of at most `trips` steps, one of which gives `after`."""
        wide = widened(self, after)
        return wide, wide


Value = Array | Sizes | Resource | Variant  # whatever an edge carries


class HasShape(Protocol):
    """A tensor of which the elements are not to be read."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...


class Snapshot(Variant):
    """What a host resource holds at one moment, as a pytree.

    A kernel that only reads the resource asks for this in place of the handle, and can then be traced. A
    Session takes one in every run, and a pure function keeps the one from its conversion.
    """


@jax.tree_util.register_static
class _Dead(Variant):
    """Stands for a value that the branch taken does not have."""

    def widened(self, like: Any) -> Any:
        return blank(like)


DEAD = _Dead()


def blank(like: Any) -> Any:
    """A value with the structure and the known parts of `like`, and zeros for the rest."""
    unknown = jax.Array | jax.ShapeDtypeStruct
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, unknown) else x, like)


def widened(value: Any, like: Any) -> Any:
    """Any value, in a structure that can also hold `like`."""
    if isinstance(value, Variant):
        return value if like is DEAD else value.widened(like)
    return like.holding(value) if isinstance(like, Variant) else value


class Cell(Resource):
    """A mutable slot. Whatever a kernel stores in one is threaded through branches, loops and stages.

    Kernels read and write `value`. `content` is None where `value` would raise, and setting it is no write
    that a branch, a loop or an undo log sees.

    A compiled stage writes a variable in place by donating its buffer, which deletes the old array. It may do
    so only while `donatable` holds, and reading `content` or `value` ends that. So an array that was read
    stays valid, whichever thread holds it, at the price of one copy in the next step.
    """

    lock = threading.RLock()  # a store gives its cells its own
    donatable = False  # whether nothing but this cell refers to `stored`
    writer: tuple[object, ...] = ()  # marks the undo logs under which it was last written

    def __init__(
        self, name: str, dtype: DType | None = None, shape: tensors.PartialShape = None, content: Any = None
    ) -> None:
        self.name, self.dtype, self.shape = name, dtype, shape
        self.stored = content  # None until initialised; only a holder of the lock may use it
        self.serial = next(_serials)

    @property
    def content(self) -> Any:
        with self.lock:
            self.donatable = False
            return self.stored

    @content.setter
    def content(self, content: Any) -> None:
        with self.lock:
            self.donatable, self.stored = False, content

    @property
    def value(self) -> Any:
        if (content := self.content) is None:
            raise FailedPreconditionError(
                f"the variable {self.name!r} is not initialised; run its initialiser or restore a checkpoint"
            )
        return content

    @value.setter
    def value(self, value: Any) -> None:
        context = CURRENT.get()
        if context is None or not context.tracing:
            if is_traced(value):
                raise UnimplementedError(
                    f"cannot store a traced value in {self.name!r}; jaxops.convert threads state"
                )
            if isinstance(value, np.ndarray) and value.flags.writeable:
                value = value.copy()  # it may be the caller's array
        if context is not None and context.journal is not None:
            context.journal.setdefault(self, self.content)
            self.content = value
        else:
            self.write(value, context.undo if context else None)

    def write(self, content: Any, log: UndoLog | None, donatable: bool = False) -> None:
        """Store a value for good, unless the log is told to undo it."""
        with self.lock:
            mark = log.before_write(self) if log else ()
            self.donatable, self.stored, self.writer = donatable, content, mark

    def holding(self, content: Any) -> "Cell":
        """A separate cell with the same name and type."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, stored=content, serial=next(_serials))
        twin.lock, twin.donatable, twin.writer = Cell.lock, False, ()
        return twin

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


def dereferenced(value: Any) -> Any:
    """A reference variable's value; anything else as it is."""
    return value.value if type(value) is Cell else value


def next_serial() -> int:
    """A number above the serial of every cell that exists, and below that of every later one."""
    return next(_serials)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


_NUMPY, _ARRAYS = frozenset([np.ndarray]), (np.ndarray, jax.Array)


def is_known(*values: object) -> bool:
    """Whether all of these can be read now, by Python or NumPy, without waiting for a device."""
    return _NUMPY.issuperset(map(type, values)) or not any(isinstance(x, jax.Array | Sizes) for x in values)


def namespace(*values: object) -> ModuleType:
    """NumPy if all of these are known, else jax.numpy."""
    return np if is_known(*values) else jnp


def to_host(value: Any) -> Any:
    """A JAX array as a NumPy array; anything else as it is."""
    if type(value) is np.ndarray:
        return value
    if not isinstance(value, jax.Array):
        if type(value) is Sizes:
            raise NeedsExactSizes(f"it runs on the host, and needs the values of {value.entries.tolist()}")
        return value
    if is_traced(value):
        raise NeedsHost("it needs the value of a tensor that is computed at run time")
    return np.asarray(value)


def size_of(value: Any, otherwise: float) -> float:
    """The number of elements, if it is an array."""
    return value.size if isinstance(value, _ARRAYS) else otherwise


def detached(value: Any) -> Any:
    """A value that is safe to keep: a copy of a NumPy array, whose owner may fill it again."""
    return value.copy() if isinstance(value, np.ndarray) else value


def device_dtype(dtype: DTypeLike) -> np.dtype:
    """The type in which JAX holds this one: 32 bits for 64 unless x64 is on."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


@functools.cache
def warn_of_float64() -> None:
    warnings.warn(
        "the graph has 64-bit floats, which JAX computes in 32 bits; call it under jax.enable_x64(True), "
        "or set jax_enable_x64, for TensorFlow's precision",
        stacklevel=2,
    )


def narrowed(array: np.ndarray, what: str = "a constant") -> np.ndarray:
    """A known array in the type that JAX would give it. An integer that does not fit is refused."""
    dtype = device_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if dtype.kind not in "iu":
        warn_of_float64()
    elif (lost := narrow != array).any():
        raise InvalidArgumentError(
            f"{what} holds {array[lost].flat[0]}, which does not fit in 32 bits; "
            "call the function under jax.enable_x64(True), or set jax_enable_x64"
        )
    return narrow


def to_device(value: Any) -> Any:
    """A numeric tensor as a JAX value; anything else as it is."""
    if type(value) is Sizes:
        return value.__jax_array__()
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind == "O":
        return value
    if value.size > 1 and 0 in value.strides:  # keep a broadcast out of the program's literals
        core = np.asarray(value)[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
        return jnp.broadcast_to(narrowed(np.array(core)), value.shape)
    return jnp.asarray(narrowed(np.asarray(value)))


def as_data(value: Any) -> Any:
    """Symbolic sizes as a run-time array; anything else as it is."""
    if isinstance(value, Variant):
        return value.as_data()
    return to_device(value) if type(value) is Sizes else value


def boxed(value: Any) -> Any:
    """A resource or variant as an array of rank 0, which NumPy can move like any other."""
    return tensors.object_array([value], ()) if isinstance(value, Resource | Variant) else value


def unboxed(value: Any) -> Any:
    return (
        value[()] if isinstance(value, np.ndarray) and value.dtype.kind == "O" and not value.ndim else value
    )
