"""Random programs that cut, join and pad matrices by sizes that follow from each other.

Such sizes cancel and coincide, as n and 5 - n do, which no test of a single op shows. JAXOPS_LAYOUTS=n runs
n programs.
"""

import itertools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jaxops

from oracle import imported, tf1, tf_session


def rows(x):
    return tf.shape(x)[0]


def to_rows(x, count):
    return tf.pad(x[:count], [[0, count - rows(x[:count])], [0, 0]], constant_values=1)


def to_width(x, like):
    return tf.transpose(to_rows(tf.transpose(x), tf.shape(like)[1]))


def filled_up(x, y, count):
    return tf.concat([x[:count], tf.fill([count - rows(x[:count]), tf.shape(x)[1]], 2.0), to_width(y, x)], 0)


def written(x, y, count):
    top = to_width(y, x)[: rows(x)]
    wide, new = (tf.pad(each, [[0, 0], [0, 1]]) for each in (x, top))  # TensorFlow refuses empty rows
    return tf.tensor_scatter_nd_update(wide, tf.range(rows(x) - rows(top), rows(x))[:, None], new)


def pooled(x, y, count):
    image = tf.pad(x, [[0, 1], [1, 0]], constant_values=-3)[None, :, :, None]
    return (
        tf.nn.max_pool2d(image, 2, 2, "SAME")[0, :, :, 0] + tf.nn.avg_pool2d(image, 3, 2, "SAME")[0, :, :, 0]
    )


# Each takes two matrices and a count that is not negative, and takes any sizes, 0 too.
STEPS = {
    "head": lambda x, y, count: x[:count],
    "tail": lambda x, y, count: x[count:],
    "last": lambda x, y, count: x[-count - 1 :],
    "every other": lambda x, y, count: x[count % 2 :: 2],
    "rotate and add": lambda x, y, count: tf.concat([x[count:], x[:count], to_width(y, x)], 0),
    "join": lambda x, y, count: tf.concat([x, to_width(y, x)[:3], x[:1]], 0),
    "side by side": lambda x, y, count: tf.concat([x, to_rows(y, rows(x))[:, :2]], 1),
    "to rows": lambda x, y, count: to_rows(x, count),
    "pad in front": lambda x, y, count: tf.pad(x[:count], [[count - rows(x[:count]), 1], [0, 0]]),
    "fill up": filled_up,
    "transpose": lambda x, y, count: tf.transpose(x),
    "reverse": lambda x, y, count: x[::-1],
    "roll": lambda x, y, count: tf.roll(x, count, 0),
    "reshape": lambda x, y, count: tf.reshape(x, [tf.shape(x)[1], rows(x)]),
    "in pairs": lambda x, y, count: tf.reshape(
        x[: rows(x) // 2 * 2, :2], [rows(x) // 2, 2 * tf.shape(x[:, :2])[1]]
    ),
    "tile": lambda x, y, count: tf.tile(x[:3], [2, 1]),
    "sums": lambda x, y, count: tf.sin((tf.cumsum(x, reverse=True) + tf.reduce_sum(y)) / 9),
    "product": lambda x, y, count: tf.sin(x @ to_rows(y, tf.shape(x)[1]) / 9),
    "add": lambda x, y, count: x + to_width(to_rows(y, rows(x)), x),
    "write": written,
    "pool": pooled,
}
COUNTS = [
    lambda x: 2,
    lambda x: 5,
    rows,
    lambda x: rows(x) // 2,
    lambda x: rows(x) - rows(x) // 2,
    lambda x: rows(x) % 3,
    lambda x: 5 - tf.minimum(rows(x), 5),
    lambda x: tf.minimum(tf.shape(x)[1], 3),
]
SEEDS = range(int(os.environ.get("JAXOPS_LAYOUTS", 4)))


def built(seed, shape, start):
    """A graph, the names of a result and of its gradient, and what the program does."""
    pick, told = random.Random(str(seed)).choice, []
    with tf.Graph().as_default() as graph:
        x = tf1.placeholder(tf.float32, shape, "x")
        made = start(x)
        for _ in range(3):
            step, count = pick(sorted(STEPS)), pick(range(len(COUNTS)))
            made.append(STEPS[step](made[-1], pick(made), COUNTS[count](pick(made))))
            told.append((step, count))
        y = tf.identity(made[-1])
        slope = tf.convert_to_tensor(tf.gradients(tf.sin(y), x, unconnected_gradients="zero")[0])
    return graph, [y.name, slope.name], str(told)


def assert_close(got, want, told):
    np.testing.assert_allclose(got, want, 1e-3, 1e-4, err_msg=told, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_sizes_that_depend_on_data(seed):
    def masked(x):
        return [x, tf.boolean_mask(x, x[:, 1] > 0), tf.boolean_mask(x, x[:, 0] > 0)]

    graph, fetches, told = built(seed, [6, 3], masked)
    f = jaxops.convert(imported(graph), inputs=["x:0"], outputs=fetches[:1], checks=True)

    def loss(x):
        (y,), state = f(f.state, x)
        return jnp.sin(getattr(y, "padded", y)).sum(), (y, state)

    step, rng = jax.jit(jax.grad(loss, has_aux=True)), np.random.default_rng(seed)
    with tf_session(graph) as reference:
        for shift in (-9, -0.8, 0, 0, 0.8, 9):
            x = rng.normal(shift, size=(6, 3)).astype(np.float32)
            slope, (y, state) = step(x)
            f.check(state)
            for got, want in zip((y, slope), reference.run(fetches, {"x:0": x})):
                assert_close(np.asarray(got), want, told)


@pytest.mark.parametrize("seed", SEEDS)
def test_sizes_that_vary_between_requests(seed):
    graph, fetches, told = built(-1 - seed, [None, None], lambda x: [x])
    rng = np.random.default_rng(seed)
    with tf_session(graph) as reference, jaxops.Session(imported(graph)) as session:
        for shape in [(7, 5), (6, 6), (5, 7), (8, 8), (3, 5), (4, 2), (2, 3)]:
            feeds = {"x:0": rng.normal(size=shape).astype(np.float32)}
            for got, want in zip(session.run(fetches, feeds), reference.run(fetches, feeds)):
                assert_close(got, want, told)


def test_sizes_too_intricate_for_jax_to_compare_still_get_an_answer():
    def thinned(x):
        x = x[rows(x) // 2 % 2 :: 2]
        x = tf.concat([x[2:], x[:2], x], 0)
        return x[(rows(x) - rows(x) // 4) % 2 :: 2]

    with tf.Graph().as_default() as graph:
        x = tf1.placeholder(tf.float32, [None], "x")
        fetches = [thinned(x).name, thinned(tf.boolean_mask(x, x > 0)).name]
    with tf_session(graph) as reference, jaxops.Session(imported(graph)) as session:
        for fetch, size in itertools.product(fetches, (9, 10, 11, 12)):
            feeds = {"x:0": np.random.default_rng(size).normal(size=size).astype(np.float32)}
            assert_close(session.run(fetch, feeds), reference.run(fetch, feeds), fetch)
