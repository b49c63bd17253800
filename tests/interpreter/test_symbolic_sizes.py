"""Whole graphs that are traced once with symbolic sizes, and then agree with TensorFlow at several."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors
from jaxops.kernels.symbols import DistinctSymbols

from oracle import assert_same, floats, ints


def _specs(shapes, dtypes):
    scope = jax.export.SymbolicScope()
    return [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), t) for s, t in zip(shapes, dtypes)
    ]


def _converted(function, specs, **options):
    """TensorFlow's trace with the same sizes unknown, and ours."""
    signature = [tf.TensorSpec([n if isinstance(n, int) else None for n in x.shape], x.dtype) for x in specs]
    theirs = tf.function(function, autograph=False).get_concrete_function(*signature)
    return theirs, jaxops.convert(theirs, **options)


def agree_at(function, shapes, *calls, tolerance=1e-4, **options):
    """One artefact for these shapes gives TensorFlow's results for each tuple of arguments."""
    specs = _specs(shapes, [x.dtype for x in calls[0]])
    theirs, f = _converted(function, specs, **options)
    leaves, structure = jax.tree.flatten(f.state)

    def flat(leaves, *arguments):
        outputs, state = f(structure.unflatten(leaves), *arguments)
        return jax.tree.leaves(outputs), jax.tree.leaves(state)

    artefact = jax.export.export(jax.jit(flat), platforms=["cpu", "tpu"])(leaves, *specs)
    for arguments in calls:
        found, leaves = artefact.call(leaves, *arguments)
        for got, want in zip(found, tf.nest.flatten(theirs(*map(tf.constant, arguments))), strict=True):
            assert_same(got, want.numpy(), tolerance, narrowed=True)
    return lambda *arguments: f.check(structure.unflatten(artefact.call(leaves, *arguments)[1]))


def _mlp(keras):
    x, layers = keras.Input((5,)), keras.layers
    y = layers.Dense(3, "softmax")(layers.BatchNormalization()(layers.Dense(8, "relu")(x)))
    return keras.Model(x, y), "b, 5", [floats(1, 5), floats(6, 5)]


def _transformer(keras):
    x, layers = keras.Input((None,), dtype="int32"), keras.layers
    hidden = layers.Embedding(10, 6)(x)
    hidden = layers.LayerNormalization()(
        hidden + layers.MultiHeadAttention(2, 3)(hidden, hidden, use_causal_mask=True)
    )
    y = layers.GlobalAveragePooling1D()(layers.Dense(4, "gelu")(hidden))
    return keras.Model(x, y), "b, t", [ints(1, 1), ints(3, 7)]


def _speech(keras):
    x, layers = keras.Input((None, 3)), keras.layers
    hidden = layers.Conv1D(4, 5, strides=2, padding="same")(x)
    y = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(hidden)
    return keras.Model(x, y), "b, t, 3", [floats(1, 1, 3), floats(2, 8, 3)]


def _segmenter(keras):
    x, layers = keras.Input((None, None, 2)), keras.layers
    hidden = layers.BatchNormalization()(layers.Conv2D(3, 3, strides=2, padding="same")(x))
    hidden = layers.SeparableConv2D(3, 3, padding="same")(layers.MaxPool2D(padding="same")(hidden))
    hidden = layers.UpSampling2D(interpolation="bilinear")(layers.AveragePooling2D(3, 1, "same")(hidden))
    y = layers.Conv2DTranspose(2, 3, strides=2, padding="same")(layers.UpSampling2D()(hidden))
    return keras.Model(x, y), "b, h, w, 2", [floats(2, 1, 2, 2), floats(1, 9, 6, 2)]


def _masked(keras):
    x, layers = keras.Input((None,), dtype="int32"), keras.layers
    hidden = layers.Embedding(10, 3, mask_zero=True)(x)
    y = layers.Bidirectional(layers.GRU(2))(hidden)[:, :3] + layers.GlobalAveragePooling1D()(hidden)
    return keras.Model(x, y), "b, t", [np.int32([[4]]), np.int32([[1, 2, 3, 0], [5, 0, 0, 0]])]


@pytest.mark.parametrize("package", ["tf_keras", "keras"])
@pytest.mark.parametrize("build", [_mlp, _transformer, _speech, _segmenter, _masked])
def test_keras_models_and_their_gradients(package, build):
    keras = pytest.importorskip(package)
    keras.utils.set_random_seed(0)
    model, shape, batches = build(keras)

    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = tf.reduce_mean(tf.square(y - 0.5))
        return y, [tf.convert_to_tensor(g) for g in tape.gradient(loss, model.trainable_variables)]

    agree_at(step, [shape], *([x] for x in batches), tolerance=1e-3)


def _length(x):
    return tf.shape(x)[0]


def _fractions(x):
    n = tf.cast(_length(x), tf.float32)
    return (
        n * 0.75,
        tf.math.ceil(n / 3),
        (n - 4) / 2 + 2,
        tf.cast(tf.cast((n - 4) / 3, tf.int32) + 1, n.dtype),
    )


def _scale_gradient(x):
    scale = tf.ones([2])
    y = tf.compat.v1.nn.fused_batch_norm(x[1:, None, None], scale, tf.zeros([2]))[0]
    return tf.gradients(y**2, scale)


def _running_sums(x):
    return tf.scan(lambda total, row: total * 0.5 + row, x, tf.zeros([2]), reverse=True)


def _pushed(x):
    def step(i, rows):
        return i + 2, rows.write(rows.size(), x[i] * 2)

    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[2])
    return tf.while_loop(lambda i, _: i < _length(x), step, (0, rows))[1].read(0)


def _until_large(x):
    step = lambda i, total: (i + 1, total + tf.abs(x[i]))  # noqa: E731
    return tf.while_loop(lambda i, total: (i < _length(x)) & (total[0] < 2), step, (0, tf.zeros([2])))


def _branch_on_places(x):
    places = tf.argmax(x) + tf.range(_length(x), dtype=tf.int64)[:, None]
    return tf.cond(x[0, 0] > 0, lambda: places + 1, lambda: -places)


def _ragged_rows(x):
    values, count = tf.reshape(x, [-1]), _length(x)
    splits = tf.concat([tf.range(count) // 2 * 3, [2 * count]], 0)
    by_splits = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    by_ids = tf.RaggedTensor.from_value_rowids(values, tf.range(2 * count) // 5 * 2, count, validate=False)
    return [rows.to_tensor(shape=[count, 4]) for rows in (by_splits, by_ids)]


PROGRAMS = {
    "sizes as results": lambda x: (tf.shape(x), tf.size(x) * 2 - 1, tf.sqrt(tf.cast(_length(x), tf.float32))),
    "reshape": lambda x: tf.reshape(tf.tile(x, [_length(x), 2]), [-1, _length(x), 2]),
    "slices": lambda x: (x[1:], x[:-2], x[::-2], x[-3:], x[-1], x[2:5:2]),
    "slices by size": lambda x: (x[: _length(x) // 2], x[_length(x) - 3 :], x[_length(x) - 1]),
    "gradients of slices": lambda x: tf.gradients([x[1::2] ** 2, x[::-1][:3] ** 3, x[-1]], x),
    "padding": lambda x: tf.pad(x, [[_length(x) % 3, 1], [0, _length(x)]]),
    "ranges": lambda x: (tf.range(_length(x), 0, -2), tf.eye(_length(x))),
    "mask": lambda x: tf.sequence_mask([1, 2], _length(x)),
    "fractions": lambda x: [tf.ones([tf.cast(n, tf.int32)]) for n in _fractions(x)],
    "a fraction's value": lambda x: x * tf.cast(_length(x) / 3, tf.float32),
    "axes that may be empty": lambda x: (_running_sums(x[1:]), tf.cumsum(x[2:], exclusive=True)),
    "batch norm of nothing": _scale_gradient,
    "branch on a size": lambda x: tf.cond(_length(x) > 2, lambda: x * 2, lambda: tf.zeros_like(x)),
    "sizes from branches": lambda x: tf.ones(tf.cond(x[0, 0] > 0, lambda: tf.shape(x), lambda: tf.shape(-x))),
    "scan": _running_sums,
    "gradient of a scan": lambda x: tf.gradients(_running_sums(x) ** 2, x),
    "map": lambda x: tf.map_fn(tf.sin, x),
    "growing list": _pushed,
    "early exit": _until_large,
    "gather's gradient": lambda x: tf.convert_to_tensor(tf.gradients(tf.gather(x, [0, 0]) ** 2, x)[0]),
    "either may be 1": lambda x: x[:1] + x[: tf.minimum(_length(x), 100)] + x,
    "ragged rows": _ragged_rows,
    "a branch on places": _branch_on_places,
    "seeded": lambda x: tf.random.stateless_normal(tf.shape(x), [1, 2]),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    agree_at(PROGRAMS[name], ["n, 2"], *([floats(n, 2)] for n in (1, 2, 7)))


def test_first_version_loops(control_flow):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2])
        (y,) = tf.gradients(_running_sums(x) ** 2, x)
    loaded = jaxops.load_graph(graph.as_graph_def().SerializeToString())
    f = jaxops.convert(loaded, inputs=x.name, outputs=y.name)
    artefact = jax.export.export(jax.jit(lambda x: f(f.state, x)[0][0]))(*_specs(["n, 2"], [np.float32]))
    with tf.compat.v1.Session(graph=graph) as session:
        for n in (1, 4):
            assert_same(artefact.call(floats(n, 2)), session.run(y, {x: floats(n, 2)}))


def test_many_windows_that_may_not_fit():
    def deep(x):
        for number in range(12):
            x = tf.nn.conv1d(x[:, 1:], floats(2, 2, 2, low=-1, high=1), 1, "VALID")
            x = tf.nn.max_pool1d(x, 3, 2, "VALID") if number % 4 == 0 else x
        return x

    agree_at(deep, ["1, t, 2"], [floats(1, 131, 2)], [floats(1, 150, 2)])


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_windows_that_lie_side_by_side(padding):
    pools, sizes = [tf.nn.max_pool2d, tf.nn.avg_pool2d], [[2, 2], [3, 4], [1, 5]]

    def pooled(x):
        tiles = [pool(x, size, size, padding) for pool in pools for size in sizes]
        return tf.concat([tf.reshape(each, [-1]) for each in tiles], 0)

    agree_at(pooled, ["2, h, w, 3"], *([floats(2, h, w, 3)] for h, w in [(1, 1), (6, 20), (7, 13), (2, 6)]))


def test_jax_differentiates_windows_that_may_not_fit():
    def pooled(x):
        x = tf.nn.avg_pool1d(tf.nn.conv1d(x[:, 1::2], floats(3, 2, 2), 2, "VALID"), 2, 2, "VALID")
        return tf.reduce_sum(tf.reduce_prod(tf.nn.max_pool1d(x, 3, 2, "SAME"), 1))

    specs = _specs(["b, t, 2"], [np.float32])
    _, f = _converted(pooled, specs)
    gradient = jax.jit(jax.grad(lambda x: f(f.state, x)[0]))
    assert_same(jax.export.export(gradient)(*specs).call(floats(2, 43, 2)), gradient(floats(2, 43, 2)))


def test_a_stream_moves_on_by_the_true_size():
    def draw(x):
        return tf.raw_ops.RandomUniform(shape=tf.shape(x), dtype=tf.float32, seed=1, seed2=2)

    agree_at(draw, ["n, 2"], *([floats(n, 2)] for n in (3, 1, 5)))


def test_what_cannot_be_decided_is_checked_at_run_time():
    def joined(x):
        return tf.concat([x, tf.repeat(x[::2], 2, 0)], 1)

    check = agree_at(joined, ["n, 2"], [floats(4, 2)], checks=True)
    check(floats(2, 2))
    with pytest.raises(errors.InvalidArgumentError, match=r"ConcatV2.*one shape"):
        check(floats(3, 2))


def test_two_symbols_for_one_size():
    check = agree_at(tf.add, ["m", "n"], [floats(3), floats(3, seed=1)], checks=True)
    with pytest.raises(errors.UnimplementedError, match="to be equal"):
        check(floats(3), floats(1))
    with pytest.raises(DistinctSymbols, match=r"Add' .* the sizes m and n meet here"):
        agree_at(tf.add, ["m", "n"], [floats(3), floats(3)])


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (tf.squeeze, "Squeeze"),
        (lambda x: tf.cond(_length(x) > 2, lambda: x, lambda: x[:1]), "If"),
        (lambda x: tf.zeros([tf.cast(tf.sqrt(tf.cast(_length(x), tf.float32)), tf.int32)]), "Fill"),
    ],
)
def test_what_cannot_be_traced_names_its_node(function, op):
    with pytest.raises(errors.UnimplementedError, match=rf"node '.*' \(\w*{op}\)"):
        agree_at(function, ["n, 2"], [floats(3, 2)])
