import jax
import numpy as np
import pytest

from jaxops import raw_ops
from jaxops.kernels.nn import winograd

from oracle import assert_same, floats, row, table

SAME = {"strides": [1, 1, 1, 1], "padding": "SAME"}
VALID = SAME | {"padding": "VALID"}
EXPLICIT = SAME | {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 3, 0, 0, 1, 0, 0]}


def small(*shape):
    return floats(*shape, low=-0.2, high=0.2)


x, w, dy = small(3, 9, 10, 64), small(3, 3, 64, 66), small(3, 9, 10, 66)


def ours(x, w):
    return raw_ops.Conv2D(input=x, filter=w, **SAME)


def direct(x, w):
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def is_a_convolution(platform, x, w):
    program = jax.jit(ours).trace(x, w).lower(lowering_platforms=(platform,))
    return "stablehlo.convolution" in program.as_text()


@pytest.fixture
def step_size(monkeypatch):
    winograd.winograd_on_cpu.clear_cache()
    yield lambda tiles: monkeypatch.setattr(winograd, "_TILES_AT_ONCE", tiles)
    winograd.winograd_on_cpu.clear_cache()


def with_a_nan(images):
    images = images.copy()
    images[1, 4, 5, 6] = np.nan
    return images


test_against_tensorflow = table(
    row("Conv2D", input=x, filter=w, **SAME).grad(),
    row("Conv2D", input=x, filter=w, **VALID).grad(),
    row("Conv2D", input=x, filter=w, **EXPLICIT).grad(),
    row("Conv2D", input=with_a_nan(x), filter=w, **SAME),
    row("Conv2DBackpropInput", input_sizes=x.shape, filter=w, out_backprop=with_a_nan(dy), **SAME),
    row("Conv2DBackpropFilter", input=x, filter_sizes=w.shape, out_backprop=dy, **SAME).grad(),
)


def test_only_a_cpu_uses_it_and_only_for_many_channels():
    assert not is_a_convolution("cpu", x, w)
    assert is_a_convolution("tpu", x, w) and is_a_convolution("cuda", x, w)
    assert is_a_convolution("cpu", x[..., :8], w[:, :, :8])


@pytest.mark.parametrize("tiles", [1, 10, 25, 50], ids=["rows", "uneven bands", "images", "uneven steps"])
def test_the_size_of_a_step_does_not_show(tiles, step_size):
    step_size(tiles)

    def with_gradients(f):
        y, back = jax.vjp(f, x, w)
        return y, back(dy)

    jax.tree.map(assert_same, jax.jit(lambda: with_gradients(ours))(), with_gradients(direct))


def test_a_flat_region_stays_exactly_flat_so_that_pooling_sees_its_ties():
    y = np.asarray(jax.jit(ours)(np.broadcast_to(x[:1, :1, :1], x.shape), w))
    assert len(np.unique(y[:, 2:-3, 2:-2].reshape(-1, 66), axis=0)) == 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x + 1, w - 1)),
        lambda f: jax.grad(lambda x, w: (jax.grad(f, 1)(x, w) ** 2).sum(), (0, 1)),
        lambda f: lambda x, w: jax.vmap(jax.grad(f, 1), (0, None))(jax.numpy.stack([x, -x + 1]), w),
    ],
    ids=["forward", "twice", "mapped"],
)
def test_under_transforms_it_equals_the_direct_convolution(transform, step_size):
    step_size(50)
    got, want = (jax.jit(transform(lambda x, w, f=f: (f(x, w) ** 2).mean()))(x, w) for f in (ours, direct))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_same(a / abs(b).max(), b / abs(b).max())
