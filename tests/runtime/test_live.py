import collections

import jax
import numpy as np
import optax
import pytest
import tensorflow as tf

import jaxops

from keras_models import classifier
from oracle import assert_same, floats

Pair = collections.namedtuple("Pair", "first second")


def test_nested_arguments_and_results_and_new_shapes():
    traces = []

    @tf.function
    def code(pair, options, scale=1):
        traces.append(pair.first.shape)
        return {"z": Pair(tf.sin(pair.first) * scale, None), "a": [pair.second + options["offset"]]}

    def arguments(rows):
        return Pair(floats(rows, 2), np.int64([rows])), {"offset": np.int64(1)}

    f = jaxops.convert(code, *arguments(1))
    for rows in (1, 3, 3):
        outputs, _ = jax.jit(f)(f.state, *arguments(rows))
        assert outputs["z"].second is None and outputs["a"][0] == rows + 1
        assert_same(outputs["z"].first, np.sin(floats(rows, 2)))
    assert traces == [(1, 2), (3, 2)]
    assert_same(f(f.state, *arguments(1), scale=2)[0]["z"].first, 2 * np.sin(floats(1, 2)))


def test_a_module_with_state_a_table_and_a_custom_gradient():
    class Counter(tf.Module):
        def __init__(self):
            self.calls, self.scale = (
                tf.Variable(0, trainable=False, name="calls"),
                tf.Variable(2.0, name="scale"),
            )
            self.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [5.0]), 0.0)
            self.offset = tf.constant(floats(200))

        @tf.function(input_signature=[tf.TensorSpec([None])])
        def __call__(self, x):
            clipped = tf.custom_gradient(lambda y: (y, lambda dy: dy * tf.sign(y)))
            return clipped(x * self.scale) + self.table.lookup(self.calls.assign_add(1)) + self.offset[0]

    module, x = Counter(), np.float32([1, -3])
    for code in (module, module.__call__.get_concrete_function()):
        module.calls.assign(0)
        f = jaxops.convert(code)
        y, state = jax.jit(f)(f.state, x)
        assert_same(y, module(x).numpy())
        assert jax.grad(lambda p: f(f.state.replace(params=p), x)[0].sum())(f.state.params) == {"scale": 4}  # noqa: B023
    f.write_back(f(state, x)[1])
    assert module.calls.numpy() == 2


@pytest.mark.parametrize("package", ["tf_keras", "keras"])
def test_a_keras_model_is_trained_and_written_back(package):
    _, model, x, labels = classifier("cnn", package)
    f = jaxops.convert(model, x, training=True)
    assert (len(f.state.params), len(f.state.buffers)) == (len(model.trainable_variables), 2)
    trainer = jaxops.train.Trainer(
        f, lambda y, t: optax.softmax_cross_entropy_with_integer_labels(y, t).mean(), optax.sgd(0.1)
    )
    before = model(x).numpy()
    trainer.step((x, labels))
    served = jaxops.convert(model)
    f.write_back(trainer.state)
    assert not np.allclose(model(x), before)
    assert_same(served(trainer.state, x[:3])[0], model(x[:3]).numpy())
