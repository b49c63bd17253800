"""A bucket's program: the function, traced with symbolic sizes and evaluated on padded arrays.

Tracing holds the GIL, and so holds up the requests. A bucket within another therefore uses that one's trace.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxops import padded
from jaxops.executor.buckets.shapes import Bucket, Dims, by_array
from jaxops.executor.executables import Executable
from jaxops.kernels.checks import conditions_on_sizes
from jaxops.padded.sizes import as_tuple, value_of

Function = Callable[[Any, Any, list[Any], Any], Any]


class _Traced(NamedTuple):
    trace: padded.Trace
    key: tuple[Any, ...]  # all that it follows from, but for the bucket
    conditions: str  # what the kernels demand, as a tuple of sizes that must be 0 or more
    work: padded.Work


class BucketProgram:
    """wider: a compiled program whose bucket holds all of this one."""

    def __init__(
        self, bucket: Bucket, ranks: Sequence[int], function: Function, wider: "BucketProgram | None" = None
    ) -> None:
        self.bucket, self.bounds, self.names = bucket, bucket.bounds, list(bucket.symbols)
        self.shapes = list(by_array(bucket.bounds, ranks))
        self.cost, self.seconds, self.calls = 0.0, 0.0, 0
        self._function, self._specs = function, bucket.specs(ranks)
        self._traced: _Traced | None = wider._traced if wider else None
        self.executable = Executable(self._on_padded, static=[0], donated=[1])

    @property
    def work(self) -> padded.Work | None:
        """None until it has been traced."""
        return self._traced.work if self._traced else None

    def _on_padded(self, static: Any, donated: Any, arrays: list[Any], rest: tuple[Any, Any]) -> Any:
        (fixed, sizes), count = rest, len(arrays)
        others, structure = jax.tree.flatten((donated, fixed))
        forms = [(x.dtype, x.weak_type) for x in map(jax.typeof, arrays)], [*map(jax.typeof, others)]
        key = static, structure, forms, jax.enable_x64.value, jax.default_matmul_precision.value

        def function(*given: Any) -> Any:
            donated, fixed = jax.tree.unflatten(structure, given[count:])
            return self._function(static, donated, list(given[:count]), fixed)

        if (traced := self._traced) is None or traced.key != key:
            specs = [*self._specs, *[None] * len(others)]
            with conditions_on_sizes(enforced=True) as needed:
                trace = padded.Trace(function, [*arrays, *others], specs, self.bucket.symbols)
            conditions = as_tuple(dict.fromkeys(map(str, needed)))
            self._traced = traced = _Traced(trace, key, conditions, padded.Work(trace.jaxpr))
        return traced.trace([*arrays, *others], self.bucket.symbols, sizes)

    def sizes_for(self, dims: Dims) -> list[int] | None:
        """The value of each symbol, if the program gives this request the results of its exact shapes."""
        if any(map(operator.gt, dims, self.bounds)) or (sizes := self.bucket.sizes_for(dims)) is None:
            return None
        slacks = value_of(self._traced.conditions, dict(zip(self.names, sizes))) if self._traced else ()
        return sizes if min(slacks, default=0) >= 0 else None
