"""The compiled programs of one function, exact and padded, and the choice among them for each call.

The function is `f(static, donated, arrays, fixed)`. `static` is hashable and `arrays` is a list of the arrays
whose sizes may vary. The other two are pytrees, of which the first gives up its buffers. A call goes:

    launch = programs.launch(static, arrays)
    try:
        result = launch(donated, fixed)
    except NotCompiled:
        with launch.compiling(donated, fixed):  # with no lock held
            ...                                 # start again
    return launch.trimmed(result)
"""

import contextlib
import operator
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxops import padded
from jaxops.caches import BoundedCache
from jaxops.executor.buckets.bucket_program import BucketProgram, Function
from jaxops.executor.buckets.family import Choice, Family, kind
from jaxops.executor.buckets.launch import Launch, PaddedLaunch, Paddings
from jaxops.executor.buckets.shapes import Bucket, Dims, by_array
from jaxops.executor.buckets.tightening import FOR_FEEDS, Pace, Tightener
from jaxops.executor.executables import Executable, Executables
from jaxops.executor.sharding import Placement

_FAMILIES = 64
_SHAPE, _DTYPE = operator.attrgetter("shape"), operator.attrgetter("dtype")


class Programs:
    """enabled: without it, each shape has a program of its own.

    placement: the mesh over which the arrays are split.
    refused: is told why sizes that vary cannot be padded, the first time that they cannot.
    """

    def __init__(
        self,
        function: Function,
        enabled: bool = True,
        placement: Placement | None = None,
        refused: Callable[[str], None] = lambda _: None,
        pace: Pace = FOR_FEEDS,
    ) -> None:
        self._function, self.placement, self._refused = function, placement, refused
        # The processes of a slice must run the same programs, but each sees only its own requests and clock.
        self.enabled = enabled and not (placement and placement.mesh.is_multi_process)
        self.exact = Executables(function, static=[0], donated=[1])
        self._families = BoundedCache[Hashable, Family](_FAMILIES)
        self.compilations = self.exact_compilations = 0
        self.why_not: str | None = None
        self.compile_seconds = 0.0  # that the last compilation took
        self.tightener = Tightener(self, pace)

    def launch(
        self, static: Hashable, arrays: Sequence[Any], key: Hashable = None, paddings: Paddings | None = None
    ) -> Launch:
        """key: stands for `static` and the dtypes, if the caller has something cheaper."""
        key = (static, *map(_DTYPE, arrays)) if key is None else key
        shapes = tuple(map(_SHAPE, arrays))
        executable = self.exact.cache.get((key, shapes))
        if executable and executable.is_compiled:
            return Launch(self, executable, static, arrays)
        if not self.enabled:
            return Launch(self, self.exact[key, shapes], static, arrays)
        family, dims = self._family(key, shapes), sum(shapes, ())
        choice = family.choice(dims) or self._new_choice(family, dims)
        if isinstance(choice, Choice):
            return PaddedLaunch(self, choice, static, arrays, family, key, paddings)

        def compiled() -> None:  # so the request was a sound one
            family.recent.append(dims)
            if choice:
                self._give_up(choice)

        return Launch(self, self.exact[key, shapes], static, arrays, compiled)

    def _family(self, key: Hashable, shapes: Sequence[Sequence[Any]]) -> Family:
        ranks = tuple(map(len, shapes))
        ways = self.placement.batch_ways if self.placement else 1
        return self._families.get_or_make((key, ranks), lambda: Family(ranks, ways))

    def _new_choice(self, family: Family, dims: Dims) -> Choice | str | None:
        """A bucket that is still to be compiled, or why there can be none, or None if none is called for."""
        if any(program.bucket.sizes_for(dims) for program in family.programs()):
            return None  # its sizes do not fit together in the way that the trace took them to
        recent = list(family.recent)
        bucket = family.policy.generous(dims, recent)
        if family.refused.get(kind(bucket)):
            bucket = family.policy.narrowed(bucket, dims, recent)
        if not bucket.ranges or family.refusal(bucket):
            return family.refusal(bucket)
        program = family.building.get_or_make(bucket, lambda: self.padded(family, bucket))
        return Choice(program, None)

    def _give_up(self, reason: str) -> None:
        self.why_not, was = reason, self.why_not
        if was is None:
            self._refused(reason)

    def padded(self, family: Family, bucket: Bucket) -> BucketProgram:
        return BucketProgram(bucket, family.ranks, self._function, family.around(bucket))

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.compilations += 1
        self.compile_seconds = time.perf_counter() - started

    def _like(self, shapes: Sequence[Dims], arrays: Sequence[Any]) -> list[Any]:
        """Stand-ins for arrays of these shapes, as a launch will pass them."""
        return [
            jax.ShapeDtypeStruct(
                shape,
                jax.dtypes.canonicalize_dtype(x.dtype),
                sharding=self.placement.of_batch(shape) if self.placement else None,
            )
            for shape, x in zip(shapes, arrays)
        ]

    def compile_padded(self, family: Family, program: BucketProgram, args: tuple[Any, ...]) -> bool:
        """Whatever goes wrong, the exact shapes can still run, and will report any fault of the caller's."""
        static, donated, arrays, fixed = args
        sizes = np.zeros(len(program.bucket.ranges), np.int32)
        try:
            with self.counted():
                program.executable.compile(
                    static, donated, self._like(program.shapes, arrays), (fixed, sizes)
                )
        except Exception as error:
            family.refused.put(kind(program.bucket), _reason(error))
            family.building.discard(program.bucket)
            return False
        return True

    def compile_exact(self, key: Hashable, shapes: tuple[Dims, ...], args: tuple[Any, ...]) -> Executable:
        static, donated, arrays, fixed = args
        executable = self.exact[key, shapes]
        with self.counted():
            executable.compile(static, donated, self._like(shapes, arrays), fixed)
        return executable

    def compile_ahead(self, key: Hashable, buckets: Sequence[Bucket], args: tuple[Any, ...]) -> None:
        """Compile these buckets, and keep them. args: the function's, with arrays of the right ranks."""
        family = self._family(key, [*map(_SHAPE, args[2])])
        for bucket in buckets:
            if not bucket.ranges:
                self.compile_exact(key, tuple(by_array(bucket.bounds, family.ranks)), args)
            elif bucket not in family.promised:
                if not self.compile_padded(family, program := self.padded(family, bucket), args):
                    raise padded.NoRule(family.refused.get(kind(bucket)))
                family.promise(program)

    def describe(self) -> list[str]:
        lines = [
            f"bucket: {program.bucket.describe(family.ranks)}"
            for _, family in self._families.items()
            for program in sorted(family.programs(), key=operator.attrgetter("cost"))
        ]
        return lines + ([f"no bucket: {self.why_not}"] if self.why_not else [])


def _reason(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
