"""TensorFlow runs these ops only on a GPU, so they are compared with Keras's cells and its packing."""

import jax
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras.src.layers.rnn.gru_lstm_utils import canonical_to_params

import jaxops
from jaxops import raw_ops

from oracle import assert_same, floats, row, table

X, LENGTHS, UNITS = floats(4, 2, 5), np.int32([4, 2]), 3
KINDS = {"lstm": tf_keras.layers.LSTM, "gru": tf_keras.layers.GRU, "rnn_tanh": tf_keras.layers.SimpleRNN}


def keras_pass(mode, inputs, seed):
    """A Keras layer, and its weights and biases for each of cuDNN's gates."""
    kind = KINDS.get(mode, lambda *args, **more: KINDS["rnn_tanh"](*args, activation="relu", **more))
    layer = kind(
        UNITS,
        return_sequences=True,
        return_state=True,
        zero_output_for_mask=True,
        unroll=True,
    )
    layer.build((None, None, inputs))
    kernel, recurrent, bias = (floats(*w.shape, low=-1, high=1, seed=seed) for w in layer.weights)
    layer.set_weights([kernel, recurrent, bias])
    order = {"lstm": [0, 1, 2, 3], "gru": [1, 0, 2]}.get(mode, [0])
    parts = [kernel, recurrent, *(bias if mode == "gru" else [bias * 0.25, bias * 0.75])]
    gates = [np.split(part, len(order), -1)[gate] for part in parts for gate in order]
    return layer, gates[: 2 * len(order)], gates[2 * len(order) :]


def packed(weights, biases):
    return canonical_to_params(weights, biases, tf.constant([-1]), transpose_weights=True).numpy()


@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_tanh", "rnn_relu"])
def test_one_layer_is_the_keras_layer_with_its_gradients(mode):
    layer, weights, biases = keras_pass(mode, 5, 0)
    h, c = floats(1, 2, UNITS), floats(1, 2, UNITS, seed=1) if mode == "lstm" else np.float32(0)
    x, first = tf.constant(X), tf.constant(h)
    with tf.GradientTape() as tape:
        tape.watch([x, first])
        states = [first[0], tf.constant(c[0])] if mode == "lstm" else [first[0]]
        output, *finals = layer(tf.transpose(x, [1, 0, 2]), initial_state=states)
        total = tf.reduce_sum(output) + tf.reduce_sum(finals)
    x_grad, h_grad, kernel_grad = tape.gradient(total, [x, first, layer.weights[0]])

    version = "V2" if mode == "gru" else ""
    given = {"input": X, "input_h": h, "input_c": c, "params": packed(weights, biases), "rnn_mode": mode}
    ours = getattr(raw_ops, f"CudnnRNN{version}")(**given)
    assert_same(np.swapaxes(ours.output, 0, 1), output)
    for got, want in zip(ours[1:3], finals):
        assert_same(got[0], want)
    ones = {f"{name}_backprop": np.ones_like(value) for name, value in zip(ours._fields[:3], ours)}
    back = getattr(raw_ops, f"CudnnRNNBackprop{version}")(**given, **ours._asdict(), **ones)
    assert_same(back.input_backprop, x_grad)
    assert_same(back.input_h_backprop, h_grad)
    last_gate = np.asarray(back.params_backprop)[: np.size(kernel_grad)].reshape(-1, 5)[-UNITS:]
    assert_same(last_gate.T, kernel_grad[:, -UNITS:])


def test_stacked_in_both_directions_with_lengths_and_the_batch_first():
    passes = [keras_pass("lstm", 5 if n < 2 else 2 * UNITS, n) for n in range(4)]
    h, c = floats(2, 4, UNITS), floats(2, 4, UNITS, seed=1)
    x, mask, finals = tf.constant(X.swapaxes(0, 1)), tf.sequence_mask(LENGTHS), []

    def run_pass(n):
        def turned(x):
            return tf.reverse_sequence(x, LENGTHS, 1) if n % 2 else x

        states = [tf.constant(h[:, n]), tf.constant(c[:, n])]
        output, *last = passes[n][0](turned(x), mask=mask, initial_state=states)
        return turned(output), *last

    for pair in (0, 1), (2, 3):
        runs = [run_pass(n) for n in pair]
        x = tf.concat([run[0] for run in runs], 2)
        finals += [run[1:] for run in runs]
    params = raw_ops.CudnnRNNCanonicalToParams(
        num_layers=2,
        num_units=UNITS,
        input_size=5,
        weights=[weight.T for _, weights, _ in passes for weight in weights],
        biases=[bias for _, _, biases in passes for bias in biases],
        direction="bidirectional",
    )

    def run(x):
        given = {"input": x, "input_h": h, "input_c": c, "params": params, "sequence_lengths": LENGTHS}
        return raw_ops.CudnnRNNV3(**given, direction="bidirectional", time_major=False)[:3]

    ours = jax.jit(jax.vmap(run))(X.swapaxes(0, 1)[None])
    for got, want in zip(ours, [x, *np.transpose(finals, (1, 2, 0, 3))], strict=True):
        assert_same(got[0], want)


def projected_lstm(x, h, c, params, lengths):
    """One layer of 5 units that takes its input as it is, and projects its output to 2."""
    recurrent, projection, *biases = tf.split(params, [40, 10, 20, 20])
    h, c, outputs = h[0], c[0], []
    for step in tf.unstack(x):
        from_h = tf.matmul(h, tf.reshape(recurrent, [20, 2]), transpose_b=True)
        i, f, new, o = tf.split(tf.tile(step, [1, 4]) + from_h + sum(biases), 4, 1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(new)
        h = tf.matmul(tf.sigmoid(o) * tf.tanh(c), tf.reshape(projection, [2, 5]), transpose_b=True)
        outputs.append(h)
    return tf.stack(outputs), h[None], c[None], tf.zeros([0]), tf.zeros([0], tf.int8)


SIZES = {"num_layers": 1, "num_units": 2, "input_size": 3}
SHAPES = [(2, 3)] * 4 + [(2, 1)] * 4 + [(1, 2)] + [(2,)] * 8
PARTS = [floats(*shape, seed=seed) for seed, shape in enumerate(SHAPES)]


def split(shapes):
    sizes = [int(np.prod(shape)) for shape in shapes]
    return lambda *inputs: [*map(tf.reshape, tf.split(inputs[3], sizes), shapes)]


test_cudnn = table(
    row(
        "CudnnRNNV3",
        input=X,
        input_h=floats(1, 2, 2),
        input_c=floats(1, 2, 5),
        params=floats(90),
        sequence_lengths=np.int32([4, 4]),
        input_mode="auto_select",
        num_proj=2,
    )
    .like(projected_lstm)
    .grad(),
    row("CudnnRNNParamsSize", **SIZES, T=np.float32, S=np.int32, rnn_mode="gru").like(
        lambda *_: tf.constant([3 * 2 * (3 + 2 + 2)])
    ),
    row("CudnnRNNParamsToCanonical", **SIZES, params=floats(14), num_params=2, rnn_mode="rnn_relu").like(
        split([(2, 3), (2, 2), (2,), (2,)])
    ),
    row(
        "CudnnRNNParamsToCanonicalV2",
        **SIZES,
        params=floats(50),
        num_params_weights=9,
        num_params_biases=8,
        num_proj=1,
    ).like(split(SHAPES)),
    row("CudnnRNNCanonicalToParamsV2", **SIZES, weights=PARTS[:9], biases=PARTS[9:], num_proj=1).like(
        lambda *inputs: tf.concat([tf.reshape(part, [-1]) for part in inputs[3] + inputs[4]], 0)
    ),
)


def test_dropout_acts_between_layers_and_the_gradient_op_uses_the_same_mask():
    """Two layers that copy their input, so that the output and its gradient are both the mask."""
    x, copy, zeros = np.ones((20, 10, 4), np.float32), np.eye(4).ravel(), np.zeros(16)
    given = {
        "input": x,
        "input_h": np.zeros((2, 10, 4), np.float32),
        "input_c": np.float32(0),
        "params": np.concatenate([copy, zeros, copy, zeros, zeros]).astype(np.float32),
        "sequence_lengths": np.full(10, 20, np.int32),
        "rnn_mode": "rnn_relu",
        "dropout": 0.75,
        "seed": 1,
    }
    first, second = raw_ops.CudnnRNNV3(**given), raw_ops.CudnnRNNV3(**given)
    assert np.unique(first.output).tolist() == [0, 4] and 0.8 < first.output.mean() < 1.2
    assert (first.output != second.output).any()
    cotangents = {
        "output_backprop": x,
        "output_h_backprop": given["input_h"],
        "output_c_backprop": np.float32(0),
    }
    assert_same(raw_ops.CudnnRNNBackpropV3(**given, **second._asdict(), **cotangents)[0], second.output)
    assert_same(raw_ops.CudnnRNNV3(**given, is_training=False).output, x)


def test_parameters_of_another_size_are_refused():
    with pytest.raises(jaxops.errors.InvalidArgumentError, match=r"params has shape \[7\], expected \[120\]"):
        raw_ops.CudnnRNN(input=X, input_h=floats(1, 2, 3), input_c=floats(1, 2, 3), params=floats(7))
