"""The rows of the op tables, run as a bucket runs them: on padded arrays, with garbage in the padding."""

import collections
import os

import jax
import numpy as np
import pytest
from symbolic import cases, rows_of

from jaxops import errors, padded
from jaxops.kernels import registry
from jaxops.kernels.checks import conditions_on_sizes
from jaxops.padded.sizes import value_of

from op_coverage import passed
from oracle import _needs_64_bits, assert_same

# For all rows and more sizes, which takes some minutes: JAXOPS_ALL_ROWS=1 pytest tests/padded
THOROUGH = bool(os.environ.get("JAXOPS_ALL_ROWS"))
ROOM = 3  # between a row's own size and the bound
MAIN = ["array", "math", "nn", "image"]
OTHERS = ["linalg", "signal", "random", "sparse", "ragged", "quantize", "rnn", "xla"]


def with_garbage(array, shape):
    garbage = np.nan if jax.numpy.issubdtype(array.dtype, np.inexact) else 77
    wide = np.full(shape, garbage).astype(array.dtype)
    wide[tuple(map(slice, array.shape))] = array
    return wide


def answers(case):
    """The outputs at the row's own sizes. TensorFlow's need no compilation, but may not fit in 32 bits."""
    theirs = [*map(np.asarray, case.row.answers())]
    return theirs if case.x64 or not any(map(_needs_64_bits, theirs)) else case.exact(case.arrays())


def compare(case):
    """Gives whether it ran padded at all. It raises if that gave other results than the exact shapes."""
    ranges = {f"n{n}": padded.Range(min(n, 2), n + ROOM) for n in case.sizes}
    shapes = [", ".join(map(str, spec.shape)) for spec in case.specs()]
    bounds = [x.shape for x in case.arrays({name: high for name, (_, high) in ranges.items()})]
    needed, ran = [], False

    @jax.jit
    def program(arrays, sizes):
        with conditions_on_sizes(enforced=True) as conditions:
            result = padded.Trace(case.function, arrays, shapes, ranges)(arrays, ranges, sizes)
        needed.extend(map(str, conditions))
        return result

    # At other sizes, that op may also list axes of size 1, over which a sum changes nothing.
    for change in (0, -1, 1, ROOM) if THOROUGH and case.row.op != "BroadcastGradientArgs" else (0,):
        sizes = {f"n{n}": max(n + change, min(n, 2)) for n in case.sizes}
        arrays = case.arrays(sizes)
        with jax.enable_x64(case.x64):
            (outputs, code), true = program([*map(with_garbage, arrays, bounds)], np.int32([*sizes.values()]))
        if any(value_of(each, sizes) < 0 for each in needed):
            continue
        want = case.exact(arrays) if THOROUGH else answers(case)
        assert bool(code) == (want is None), (case.row, sizes)
        for at, (got, exact) in enumerate(zip(outputs, want or ())):
            assert_same(true.trimmed(at, got, sizes), exact, case.row.tolerance, narrowed=True)
        ran |= want is not None
    return ran


def runs_padded(row):
    for case in cases(row):
        try:
            if compare(case):
                return True
        except (errors.UnimplementedError, errors.InvalidArgumentError, padded.NoRule):
            continue
    return False


@pytest.mark.parametrize("family", MAIN + OTHERS)
def test_ops_give_the_same_results_padded(family):
    rows, found, wrong = collections.defaultdict(list), set(), []
    for row in rows_of(family):
        rows[row.op].append(row)
    kernels = registry.all_kernels().items()
    ops = {op for op, k in kernels if registry.families[op] == family and (not k.host or callable(k.host))}
    for op in sorted(ops):
        for row in rows[op]:
            try:
                found |= {op} if (THOROUGH or op not in found) and runs_padded(row) else set()
            except AssertionError as error:
                wrong.append(f"{op}: {' '.join(str(error).split())[:400]}")
    assert not wrong, "\n".join(wrong)
    passed("padded", found)
    assert len(found) >= (0.9 * len(ops) if family in MAIN else 0), sorted(ops - found)
    print(f"{family}: {len(found)} of {len(ops)}; not {' '.join(sorted(ops - found))}")
