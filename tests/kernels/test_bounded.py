"""The rows of the op tables, on tensors whose sizes depend on data, and through the ops' device forms."""

import collections
import contextlib
import os

import jax
import numpy as np
import pytest
from symbolic import rows_of

from jaxops import errors
from jaxops.interpreter import small_sizes
from jaxops.interpreter.estimates import Estimate
from jaxops.interpreter.numerics import matmul_precision
from jaxops.kernels import Cell, Store, registry
from jaxops.kernels.binder import Call
from jaxops.kernels.bounded import Bounded, as_result
from jaxops.kernels.context import Context

from oracle import assert_same

THOROUGH = bool(os.environ.get("JAXOPS_ALL_ROWS"))
FAMILIES = ["array", "math", "nn", "image", "sparse", "ragged", "rnn"]
registry.all_kernels()


def bound(row):
    """The row's call, with its device form if it has one, and its inputs."""
    attrs, values = row.bound()
    call = Call(registry.find(row.op), attrs)
    if not all(dtype.is_numeric for dtype in call.input_dtypes + call.output_dtypes):
        return None, []
    if row.op in registry.device_forms and (call.host or not callable(call.kernel.host)):
        call.device = Call(registry.device_forms[row.op], attrs)
    return call, values


def traced(call, values, rows=None):
    """A jitted function of the inputs. Those with so many rows come padded, with a run-time count."""
    fed = [at for at, given in enumerate((call.device or call).inputs) if given.role.name != "STATIC"]
    fed = [
        at
        for at in fed
        if call.device or call.inputs[at].role.name != "OFFSET" or values[at].shape[:1] == (rows,)
    ]
    cut = [at for at in fed if values[at].shape[:1] == (rows,)]

    codes = {}

    @jax.jit
    def function(arrays, count):
        inputs, store, code = list(values), Store(), Cell("error code", content=np.int32(0))
        for at, array in zip(fed, arrays):
            inputs[at] = Bounded.of_rows(array, {0: count}) if at in cut else array
        context = Context(store, store.cells, tracing=True, code=code, codes=codes, bounded=True, max_size=64)
        context.estimate = lambda index: np.array(Estimate(), object)
        with context.active(), matmul_precision():
            return [*map(as_result, small_sizes.applied(call, inputs, context))], code.content

    def run(count):
        given = [x[:count] if at in cut else x for at, x in enumerate(values)]
        arrays = [with_garbage(given[at], rows + 2) if at in cut else given[at] for at in fed]
        outputs, code = function(arrays, count or 0)
        if code and list(codes)[code - 1].error is not errors.InvalidArgumentError:
            raise errors.UnimplementedError(list(codes)[code - 1].message)  # it declined, and said so
        return given, None if code else outputs

    return run if cut or rows is None else None


def with_garbage(array, rows):
    garbage = np.nan if jax.numpy.issubdtype(array.dtype, np.inexact) else 77
    return np.concatenate(
        [array, np.full((rows - len(array), *array.shape[1:]), garbage).astype(array.dtype)]
    )


def agrees(row, call, given, outputs):
    store = Store()
    try:
        with Context(store, store.cells, on_host=True).active() as context, matmul_precision():
            wanted = call(context, given, True)
    except errors.OpError:
        return False  # TensorFlow refuses some empty inputs that have a plain meaning
    assert outputs is not None, "a check failed"
    for got, want in zip(outputs, wanted, strict=True):
        assert_same(np.asarray(got), np.asarray(want), row.tolerance)
    return True


def rows_by_op(family):
    found = collections.defaultdict(list)
    for row in rows_of(family):
        found[row.op].append(row)
    return found


@pytest.fixture(autouse=True)
def wide():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("op", sorted(registry.device_forms))
def test_a_device_form_gives_the_host_kernels_results(op):
    rows = [(row, *bound(row)) for row in rows_by_op(registry.families[op])[op]]
    rows = [each for each in rows if each[1] and each[1].device and all(x.size < 2000 for x in each[2])]
    ran = 0
    for row, call, values in rows if THOROUGH else rows[:3]:
        with contextlib.suppress(errors.UnimplementedError):
            ran += agrees(row, call, *traced(call, values)(None))
    assert ran or not rows  # those with no rows of numbers are among the programs of test_data_sizes


@pytest.mark.parametrize("family", FAMILIES)
def test_ops_take_rows_whose_number_depends_on_data(family):
    """With no row, one, and all of them. It takes a sample, unless JAXOPS_ALL_ROWS is set."""
    ran, refused, wrong = set(), {}, []
    ops = sorted(rows_by_op(family).items())
    for op, rows in ops if THOROUGH else ops[:: 1 + len(ops) // 12]:
        for row in rows[:2]:
            call, values = bound(row)
            counts = [len(x) for x in values if x.ndim and 1 < len(x) < 100][:1]
            if not call or (call.host and not call.device) or not counts or op == "BroadcastGradientArgs":
                continue
            try:
                if run := traced(call, values, counts[0]):
                    ran |= {op for count in (0, 1, counts[0]) if agrees(row, call, *run(count))}
            except errors.UnimplementedError as error:
                refused[op] = error.message
            except AssertionError as error:
                wrong.append(f"{op}: {' '.join(str(error).split())[:300]}")
    print(len(ran), *(f"{op}: {why[-170:]}" for op, why in refused.items() if op not in ran), sep="\n")
    assert not wrong, "\n".join(wrong)
    assert ran
