"""Each rule gives the values and gradients of the exact shapes, with NaN in the padding."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from jaxops import padded
from jaxops.padded import sizes as size_rules
from jaxops.padded.site import RULES

# The symbols are at least 1, so an axis that may be empty has the size `n - 1`.
RANGES = {"n": padded.Range(1, 8), "m": padded.Range(1, 6)}
KERNEL = np.random.default_rng(0).normal(size=(3, 3, 2, 4)).astype(np.float32)
PICKS = np.array([0, 3, -2, 6, 1, 9], np.int32)


def conv(x, kernel=KERNEL, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
    )


def snug(x, kernel, stride, **options):
    """A convolution with no input left over, which JAX can differentiate at a symbolic size."""
    extra = [(-(-size // stride) - 1) * stride + 3 - size for size in x.shape[1:3]]
    x = lax.pad(x, 0.0, [(0, 0, 0), *((more // 2, more - more // 2, 0) for more in extra), (0, 0, 0)])
    return conv(x, kernel, (stride, stride), "VALID", **options)


def pool(x, function, start, size=3, stride=2, padding="SAME"):
    return lax.reduce_window(x, np.float32(start), function, (size, size), (stride, stride), padding)


def recurrence(x, reverse=False):
    return lax.scan(lambda c, row: (jnp.tanh(c + row), c * row), jnp.ones(x.shape[1:]), x, reverse=reverse)


def labels(x, count):
    return (jnp.abs(x) * 100).astype(np.int32) % count


def halved(x):
    return lax.while_loop(lambda y: jnp.abs(y).sum() > 0.5, lambda y: y / 2, lax.stop_gradient(x))


# The shapes of the arguments, and the function.
CASES = {
    "elementwise": ("n - 1, m; m", lambda x, y: jnp.where(x > 0, jnp.exp(x) * y, jnp.sin(x) / 2).T),
    "igamma": ("n", lambda x: lax.igamma(jnp.abs(x) + 1, jnp.abs(x) + 2)),
    "size": ("n - 1, m", lambda x: (x + x.size, jnp.arange(x.shape[0]) * x.shape[1])),
    "sum": ("n - 1, m - 1", lambda x: (x.sum(), x.sum(0), (x > 0).all(0), (x > 0).any(1))),
    "product": ("n - 1, m - 1", lambda x: x.prod(1)),
    "cumsum": ("n, m", lambda x: (lax.cumsum(x, 0), lax.cumsum(x, 1, True))),
    "extremes": ("n, m", lambda x: (x.max(0), x.min(), x.argmax(1), x.argmin(0), labels(x, 9).max(1))),
    "statistics": ("n, m", lambda x: (x.mean(0), x.var(), jax.nn.softmax(x), jax.nn.logsumexp(x, 0))),
    "bits": ("n - 1", lambda x: (lax.reduce_xor(labels(x, 9), [0]), lax.reduce_and(labels(x, 9), [0]))),
    "reduce": (
        "n, m",
        lambda x: lax.reduce((x, x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), [0]),
    ),
    "cumulate": ("n, m", lambda x: [f(x, 1, True) for f in (lax.cumsum, lax.cummax, lax.cummin)]),
    "cumulate more": ("n", lambda x: [f(x, 0, True) for f in (lax.cumprod, lax.cumlogsumexp)]),
    "dot": ("n - 1, m - 1; m - 1, 3", lambda x, y: (x @ y, x.T @ x)),
    "sort": ("n, m", lambda x: (lax.sort(x), jnp.argsort(x, 0))),
    "search": ("5; m", lambda x, y: jnp.searchsorted(jnp.sort(x), y)),
    "ldexp": ("n", lambda x: jnp.ldexp(x, labels(x, 3)) / x.sum()),
    "top_k": ("n + 1, m + 1", lambda x: (lax.top_k(x, 2), lax.top_k(x, x.shape[1] - 1))),
    "merge nothing": ("n - 1, 2, 3", lambda x: x.T.reshape(x.size)),
    "merge": ("n, m, 4", lambda x: (x.reshape(x.shape[0] * x.shape[1], 4), x.reshape(x.size))),
    "split axes": ("2 * n, 3, m", lambda x: (x.reshape(2, -1), x.reshape(-1, 6, x.shape[2]))),
    "swap sizes": ("n, m, 2", lambda x: (x.reshape(x.shape[1], 1, -1), x.reshape(1, *x.shape, 1))),
    "pad": ("n - 1, m", lambda x: lax.pad(x, 2.0, [(1, 2, 0), (x.shape[0], x.shape[1] % 3, 2)])),
    "crop": ("n + 2, m", lambda x: lax.pad(x, 2.0, [(-1, -1, 1), (2, -1, 0)])),
    "slice": ("n + 1, m", lambda x: (x[1:], x[-2:, ::2], lax.slice_in_dim(x, x.shape[0] // 2, None, 3))),
    "split": ("n + m, 2; m", lambda x, y: lax.split(x, [y.shape[0], x.shape[0] - y.shape[0]])),
    "concatenate": ("n - 1, 2; m - 1, 2", lambda x, y: jnp.concatenate([x, jnp.ones((2, 2)), y, x])),
    "sizes that add up to a number": ("n, 2", lambda x: jnp.concatenate([*with_filling(x, 5), x])),
    "stack": ("n - 1, 2", lambda x: (jnp.stack([x, x], 1), jnp.unstack(x, axis=1), jnp.squeeze(x[:, :1], 1))),
    "tile": ("n, m", lambda x: jnp.tile(x, (2, 3))),
    "reverse": ("n - 1, m", lambda x: lax.rev(x, [0, 1])),
    "dynamic_slice": ("n + m, 3; m", lambda x, y: lax.dynamic_slice(x, (labels(y[0], 9), 1), (y.size, 2))),
    "dynamic_update": ("n + m; m", lambda x, y: lax.dynamic_update_slice(x, y, [labels(y[0], 9)])),
    "gather": ("n, m", lambda x: [x.at[PICKS].get(mode=m, fill_value=7) for m in ("clip", "fill")]),
    "gather along": ("n, m", lambda x: jnp.take_along_axis(x, labels(x, 3), 1, mode="clip")),
    "gather by data": (
        "n, 2; m - 1",
        lambda x, y: jnp.take(x, labels(y, 8).astype(np.uint8), 0, fill_value=0),
    ),
    "scatter": (
        "n, 2; m - 1, 2",
        lambda x, y: [x.at[labels(y[:, 0], 9)].add(y, mode=m) for m in ("clip", "drop")],
    ),
    "scatter more": ("n; m", lambda x, y: [f(y) for f in operator_methods(x.at[labels(y, 9)])]),
    "scatter window": (
        "n + m, 2; m",
        lambda x, y: (x.at[1 : y.size + 1, 0].set(y), x.at[: y.size, 1].add(y)),
    ),
    "conv": ("m, n, m, 2", lambda x: (conv(x), conv(x, strides=(2, 3)), conv(x, rhs_dilation=(2, 1)))),
    "conv valid": ("2, n + 2, m + 2, 2", lambda x: conv(x, strides=(2, 1), padding="VALID")),
    "conv filter": ("m, n, m, 2; 3, 3, 2, 4", lambda x, kernel: (snug(x, kernel, 2), conv(x, kernel))),
    "conv groups": ("m, n, 3, 4; 3, 3, 2, 4", lambda x, kernel: snug(x, kernel, 2, feature_group_count=2)),
    "conv transposed": ("1, n, m, 2", lambda x: lax.conv_transpose(x, KERNEL, (2, 2), "SAME")),
    "max pool": ("n, m", lambda x: (pool(x, lax.max, -np.inf), pool(x, lax.min, np.inf, 2, 3))),
    "pool tangent": ("n, m", lambda x: jax.jvp(lambda x: pool(x, lax.max, -np.inf), [x], [jnp.cos(x)])[1]),
    "valid pool": ("n + 2, m + 2", lambda x: pool(x, lax.max, -np.inf, padding="VALID")),
    "sum pool": ("n, m", lambda x: (pool(x, lax.add, 0), pool(x, lax.add, 0, 2, 1))),
    "any pool": ("n, m", lambda x: pool(lax.stop_gradient(x), lambda a, b: a * b, 1)),
    "scan": ("n - 1, m", lambda x: (recurrence(x), recurrence(x, True))),
    "fixed scan": ("3, m", recurrence),
    "while": ("n, m", lambda x: (halved(x), jax.vmap(halved)(x))),
    "cond": ("n, m", lambda x: lax.cond(x.sum() > 0, lambda: x - x.mean(), lambda: x[::-1])),
    "platform": ("n", lambda x: lax.platform_dependent(x, cpu=jnp.sum, default=jnp.max)),
    "calls": ("n, m", lambda x: jax.checkpoint(jax.jit(lambda x: jax.nn.relu(x) / x.sum()))(x)),
    "random": ("n, m", lambda x: x * jax.random.uniform(jax.random.key(3), x.shape)),
    "fft": ("n, 4", lambda x: jnp.abs(jnp.fft.rfft(x))),
    "solve": ("n, 2, 2", lambda x: jnp.linalg.solve(x @ x.mT + 3 * np.eye(2, dtype=np.float32), x)),
    "solve any size": (
        "n, 2",
        lambda x: jnp.linalg.solve(x @ x.T + 3 * jnp.eye(x.shape[0], dtype=x.dtype), x),
    ),
    "factors": ("n, 2, 2", lambda x: [f(x @ x.mT + np.diag(np.float32([1, 9]))) for f in FACTORS]),
}
# JAX itself cannot differentiate these at a symbolic size.
ONLY_FORWARD = {"product", "reduce", "cumulate", "cumulate more", "conv", "conv valid", "pool tangent"}
FACTORS = (jnp.linalg.cholesky, jnp.linalg.eigvalsh, jnp.linalg.svdvals, jnp.linalg.qr)


def with_filling(x, rows):
    kept = jax.core.min_dim(x.shape[0], rows)
    return lax.slice_in_dim(x, 0, kept), jnp.ones((rows - kept, 2))


def operator_methods(at):
    return at.max, at.min, at.subtract


def with_gradient(name):
    function = CASES[name][1]

    def both(*args):
        def total(*args):
            floats = [y for y in jax.tree.leaves(function(*args)) if y.dtype == np.float32]
            return sum((jnp.sin(y).sum() for y in floats), jnp.float32(0))

        return function(*args), jax.grad(total, range(len(args)))(*args)

    return function if name in ONLY_FORWARD else both


def shape_at(text, sizes):
    return size_rules.value_of(f"({text},)", sizes)


@pytest.mark.parametrize("name", CASES)
def test_padded_is_exact(name):
    shapes, function = CASES[name][0].split(";"), with_gradient(name)
    program = jax.jit(lambda xs, sizes: padded.Trace(function, xs, shapes, RANGES)(xs, RANGES, sizes))
    rng, most = np.random.default_rng(zlib.crc32(name.encode())), {k: high for k, (_, high) in RANGES.items()}
    for n, m in [(1, 2), (2, 1), (rng.integers(3, 8), rng.integers(3, 6)), (8, 6)]:
        sizes = {"n": int(n), "m": int(m)}
        exact = [rng.normal(size=shape_at(shape, sizes)).astype(np.float32) for shape in shapes]
        wide = [np.full(shape_at(shape, most), np.nan, np.float32) for shape in shapes]
        for array, real in zip(wide, exact):
            array[tuple(map(slice, real.shape))] = real
        found, true = program(wide, np.int32([n, m]))
        for at, (got, want) in enumerate(zip(*map(jax.tree.leaves, (found, jax.jit(function)(*exact))))):
            got = true.trimmed(at, got, sizes)
            np.testing.assert_allclose(got, want, 2e-4, 2e-5, err_msg=f"result {at} at {sizes}", strict=True)


def test_the_cases_use_every_rule(monkeypatch):
    used = set()

    def noting(rule, *args, **params):
        used.add(rule)
        return rule(*args, **params)

    rules = set(RULES.values())
    for name, rule in RULES.items():
        monkeypatch.setitem(RULES, name, functools.partial(noting, rule))
    for name, (shapes, _) in CASES.items():
        shapes = shapes.split(";")
        arrays = [np.zeros(shape_at(shape, {"n": 8, "m": 6}), np.float32) for shape in shapes]
        call = functools.partial(padded.Trace(with_gradient(name), arrays, shapes, RANGES), arrays, RANGES)
        jax.eval_shape(call, np.int32([1, 1]))
    # Older versions of JAX spell `tile` and `unstack` with other primitives, and have none to expand.
    assert {rule.__name__ for rule in rules - used} <= {"tile", "unstack", "expanded"}


def test_a_primitive_with_no_rule_is_refused_by_name():
    def spectrum(x):
        with jax.named_scope("audio"):
            return lax.fft(x.astype(np.complex64), "FFT", x.shape)

    with pytest.raises(padded.NoRule, match=r"fft .*a length that varies"):
        padded.Trace(spectrum, xs := [np.zeros(8, np.float32)], ["n"], RANGES)(xs, RANGES, [1, 1])


EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "3", "7"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["({} + {})", "({} - {})", "({} * {})", "max({}, {})", "min({}, {})"])
        | st.sampled_from(["floordiv({}, max({}, 1))", "mod({}, max({}, 1))", "(- {} + ({})^2)"]),
        inner,
        inner,
    ),
    max_leaves=5,
)


@given(EXPRESSIONS)
def test_a_range_that_is_only_estimated_holds_the_exact_one(expression):
    ranges, expression = (("a", padded.Range(1, 9)), ("b", padded.Range(4, 12))), f"a + {expression}"
    exact = size_rules.range_of.__wrapped__(expression, ranges)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(size_rules, "_MOST_TRIED", 0)
        estimated = size_rules.range_of.__wrapped__(expression, ranges)
    assert estimated.low <= exact.low <= exact.high <= estimated.high
