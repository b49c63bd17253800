"""Compiled programs that are bounded in number, and that are compiled apart from their call.

`jax.jit` compiles inside the call and keeps every program. Neither suits a server: the call holds the lock on
the variables, and each program holds memory mappings, of which Linux allows a process about 65,000. So each
key, such as a set of input shapes, gets a `jax.jit` of its own, which is freed when the key is dropped.
A call that would compile raises NotCompiled instead, and its caller compiles with no lock held.
"""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops.caches import BoundedCache
from jaxops.errors import ResourceExhaustedError
from jaxops.interpreter.numerics import compiler_options

KEPT = 128  # programs of one function
_VERSIONS = 8  # of one key's program, as when a variable changes its shape
_PROBED_BYTES = 32 * 2**20
_SPARE_MAPPINGS = 8000

_MAY_TRACE = contextvars.ContextVar("jaxops_may_trace", default=False)


class NotCompiled(Exception):
    """The call would have compiled. It has done nothing."""


def abstract(leaf: Any) -> Any:
    """What compiling needs of an array. Another thread may donate the array itself meanwhile."""
    if isinstance(leaf, jax.Array):
        sharding = leaf.sharding if leaf.committed else None
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type)
    return leaf


class Executable:
    """A jitted function that compiles only when it is told to."""

    def __init__(self, function: Callable[..., Any], static: Sequence[int], donated: Sequence[int]) -> None:
        self._function, self._static, self._donated = function, static, donated
        self._lock = threading.Lock()
        self._jitted: Any = None
        self._versions = self._probed = self.result_bytes = 0

    def _new_jit(self) -> Any:
        function = self._function

        def traced(*args: Any) -> Any:
            if not _MAY_TRACE.get():
                raise NotCompiled
            return function(*args)

        return jax.jit(
            traced,
            static_argnums=self._static,
            donate_argnums=self._donated,
            compiler_options=compiler_options(),
        )

    def __call__(self, *args: Any) -> Any:
        if self._jitted is None:
            raise NotCompiled
        if self._probed:
            self._probe()
        return self._jitted(*args)

    def call(self, *args: Any) -> Any:
        """For a caller that holds no lock: compile if need be, and call."""
        with contextlib.suppress(NotCompiled):
            return self(*args)
        self.compile(*args)
        with self.tracing_allowed():
            return self(*args)

    def _probe(self) -> None:
        """On a CPU, XLA finds that memory is short only after it has taken the donated buffers."""
        try:
            np.empty(self._probed, np.uint8)
        except MemoryError:
            raise ResourceExhaustedError(f"out of memory: the step needs {self._probed:,} bytes") from None

    @property
    def is_compiled(self) -> bool:
        return self._jitted is not None

    def compile(self, *args: Any) -> None:
        """For arguments like these. A thread that finds another at it waits, and then has little to do."""
        make_room()
        with self.tracing_allowed(), self._lock:
            self._compile(args)

    @contextlib.contextmanager
    def tracing_allowed(self) -> Iterator[None]:
        """For the call that follows `compile`, in case JAX tells its arguments from those."""
        token = _MAY_TRACE.set(True)
        try:
            yield
        finally:
            _MAY_TRACE.reset(token)

    def _compile(self, args: Sequence[Any]) -> None:
        jitted = self._jitted if self._versions % _VERSIONS else self._new_jit()
        like = [arg if at in self._static else jax.tree.map(abstract, arg) for at, arg in enumerate(args)]
        compiled = jitted.lower(*like).compile()
        memory = compiled.memory_analysis()
        self.result_bytes = memory.output_size_in_bytes if memory else 0
        if jax.default_backend() == "cpu" and memory:
            needed = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
            self._probed = needed if needed > _PROBED_BYTES else 0
        self._jitted, self._versions = jitted, self._versions + 1


class Executables:
    """The programs of one function, by key. Those used least recently are dropped."""

    def __init__(
        self, function: Callable[..., Any], *, static: Sequence[int] = (), donated: Sequence[int] = ()
    ) -> None:
        self._new = lambda: Executable(function, static, donated)
        self.cache = BoundedCache[Hashable, Executable](KEPT)
        _ALL.append(weakref.ref(self, _ALL.remove))

    def __getitem__(self, key: Hashable) -> Executable:
        return self.cache.get(key) or self.cache.get_or_make(key, self._new)


_ALL: list["weakref.ref[Executables]"] = []


class _Mappings:
    """Watches how many more memory mappings the process may make. Running out of them ends it."""

    limit = Path("/proc/sys/vm/max_map_count")
    has_compiled = True  # since they were last counted
    wanted = _SPARE_MAPPINGS

    @classmethod
    def spare(cls) -> int:
        try:
            return int(cls.limit.read_text()) - Path("/proc/self/maps").read_bytes().count(b"\n")
        except OSError:  # only Linux has the limit
            return 2**62

    @classmethod
    def note(cls, event: str, duration_secs: float, **_: Any) -> None:
        cls.has_compiled |= event.endswith("backend_compile_duration")


jax.monitoring.register_event_duration_secs_listener(_Mappings.note)


def make_room() -> None:
    """Free compiled programs if the process is short of mappings. Call it before what may compile."""
    if not _Mappings.has_compiled:
        return
    _Mappings.has_compiled = False
    if _Mappings.spare() < _Mappings.wanted:
        for executables in filter(None, [ref() for ref in list(_ALL)]):
            executables.cache.shrink(len(executables.cache) // 2)
        if _Mappings.spare() < _Mappings.wanted:
            jax.clear_caches()  # the ops that ran one by one have their programs there
            _Mappings.wanted = min(_SPARE_MAPPINGS, _Mappings.spare() // 2)
