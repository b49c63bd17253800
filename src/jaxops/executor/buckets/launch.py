"""One call of a function's programs: pads its arrays, runs the program, and trims the result."""

import contextlib
import math
import operator
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxops.errors import ResourceExhaustedError
from jaxops.executor.buckets.family import Choice, Family
from jaxops.executor.buckets.shapes import Dims
from jaxops.executor.executables import Executable, NotCompiled
from jaxops.executor.host_device import is_on_host_device

if TYPE_CHECKING:
    from jaxops.executor.buckets.programs import Programs

# Of each so many calls, a few are timed and the quickest counts. A timed call is never started ahead.
_TIMED_EVERY, _TIMED = 512, range(1, 6)  # the first call is slow for other reasons
_ALIGNMENT, _WORTH_ALIGNING = 64, 2**16  # bytes
_SHAPE = operator.attrgetter("shape")
_KEPT, _WORTH_KEEPING = 4, 2**14  # padded arrays, and the elements of each


class Paddings:
    """The large arrays that were padded last, for calls between which no array is changed in place.

    The steps of a loop, or the stages of a detector, may all read one photo.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[int, Dims], tuple[Any, Any]] = {}  # with the array, so that its id is its own

    def padded_to(self, array: Any, shape: Dims) -> Any:
        if array.size < _WORTH_KEEPING or array.shape == shape:
            return _padded_to(array, shape)
        if (found := self._kept.get((id(array), shape))) is None:
            if len(self._kept) >= _KEPT:
                self._kept.clear()
            found = self._kept[id(array), shape] = array, _padded_to(array, shape)
        return found[1]


class Launch:
    """One call, at the exact shapes."""

    __slots__ = ("_arrays", "_compiled", "_executable", "_programs", "_static")

    def __init__(
        self,
        programs: "Programs",
        executable: Executable,
        static: Hashable,
        arrays: Sequence[Any],
        compiled: Callable[[], None] | None = None,
    ) -> None:
        self._programs, self._executable, self._static, self._compiled = (
            programs,
            executable,
            static,
            compiled,
        )
        self._arrays = [*map(programs.placement.batch, arrays)] if programs.placement else list(arrays)

    @property
    def is_timed(self) -> bool:
        """Whether the call will wait for its program, to see how long that takes."""
        return False

    @property
    def result_bytes(self) -> int:
        return self._executable.result_bytes

    def on_devices(self) -> "Launch":
        """Start the arrays' transfer now, so that it overlaps the work that is still queued."""
        if not (self._programs.placement or is_on_host_device()):
            self._arrays = jax.device_put(self._arrays)
        return self

    def __call__(self, donated: Any, fixed: Any) -> Any:
        return self._executable(self._static, donated, self._arrays, fixed)

    @contextlib.contextmanager
    def compiling(self, donated: Any, fixed: Any) -> Iterator[None]:
        """Compile. Inside the block, a call may compile for itself if that did not serve."""
        with self._programs.counted():
            self._executable.compile(self._static, donated, self._arrays, fixed)
        self._programs.exact_compilations += 1
        if self._compiled:
            self._compiled()
        with self._executable.tracing_allowed():
            yield

    def trimmed(self, result: Any) -> Any:
        """The result, or any part of it, with its true shapes."""
        return result


class PaddedLaunch(Launch):
    __slots__ = ("_choice", "_dims", "_family", "_key", "_places", "_sizes", "_true")

    def __init__(
        self,
        programs: "Programs",
        choice: Choice,
        static: Hashable,
        arrays: Sequence[Any],
        family: Family,
        key: Hashable,
        paddings: Paddings | None,
    ) -> None:
        wide = [*map(paddings.padded_to if paddings else _padded_to, arrays, choice.program.shapes)]
        super().__init__(programs, choice.program.executable, static, wide)
        self._choice, self._family, self._key = choice, family, key
        self._sizes: Any = np.array(choice.sizes or [], np.int32)
        self._dims = sum(map(_SHAPE, arrays), ())

    @property
    def is_timed(self) -> bool:
        return self._choice.program.calls % _TIMED_EVERY in _TIMED

    def on_devices(self) -> Launch:
        if placement := self._programs.placement:
            self._sizes = placement.everywhere(self._sizes)
        elif not is_on_host_device():
            self._sizes = jax.device_put(self._sizes)
        return super().on_devices()

    def __call__(self, donated: Any, fixed: Any) -> Any:
        program, family, started = self._choice.program, self._family, time.perf_counter()
        if self._choice.sizes is None:
            raise NotCompiled
        try:
            result, self._true = program.executable(self._static, donated, self._arrays, (fixed, self._sizes))
        except (ResourceExhaustedError, jax.errors.JaxRuntimeError) as error:
            if isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(donated)):
                raise
            family.withdraw(program.bucket, "there is too little memory for the padding")
            raise NotCompiled from None
        self._places = jax.tree_util.tree_leaves(result)
        if self.is_timed:
            jax.block_until_ready(self._places)
            seconds = time.perf_counter() - started
            is_first = program.calls % _TIMED_EVERY == _TIMED.start
            program.seconds = seconds if is_first else min(seconds, program.seconds)
        program.calls += 1
        family.buckets.get(program.bucket)  # so that it counts as used
        family.recent.append(self._dims)
        args = self._static, donated, self._arrays, fixed
        self._programs.tightener.note(family, self._key, program, self._dims, args)
        return result

    @contextlib.contextmanager
    def compiling(self, donated: Any, fixed: Any) -> Iterator[None]:
        program, family = self._choice.program, self._family
        args = self._static, donated, self._arrays, fixed
        if not family.refused.get(program.bucket) and self._programs.compile_padded(family, program, args):
            family.add(program)
        with program.executable.tracing_allowed():
            yield

    def trimmed(self, result: Any) -> Any:
        places = {id(leaf): at for at, leaf in enumerate(self._places)}
        sizes = dict(zip(self._choice.program.names, self._choice.sizes or []))
        leaves, structure = jax.tree_util.tree_flatten(result)
        return jax.tree_util.tree_unflatten(
            structure, [self._true.trimmed(places[id(x)], x, sizes) if id(x) in places else x for x in leaves]
        )


def _zeros(shape: Dims, dtype: np.dtype) -> np.ndarray:
    """If they are many, at an address from which a CPU device takes them with no copy."""
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.zeros(shape, dtype)
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def _padded_to(array: Any, shape: Dims) -> Any:
    """On the host, since on a device each size would compile."""
    if array.shape == shape:
        return array
    wide = _zeros(shape, array.dtype)
    wide[tuple(map(slice, array.shape))] = jax.device_get(array) if isinstance(array, jax.Array) else array
    return wide
