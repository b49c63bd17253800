"""Five small Keras models with their data, for tf-keras and Keras 3 alike."""

import importlib

import numpy as np
import tensorflow as tf

from oracle import floats, ints

BATCH, CLASSES = 8, 3


def mlp(keras):
    x = keras.Input((5,), name="x")
    return x, keras.layers.Dense(8, activation="relu")(x), floats(BATCH, 5)


def cnn(keras):
    x, layers = keras.Input((6, 6, 2), name="x"), keras.layers
    hidden = layers.ReLU()(layers.BatchNormalization(momentum=0.8)(layers.Conv2D(4, 3, use_bias=False)(x)))
    hidden = layers.SeparableConv2D(4, 3, padding="same")(layers.MaxPool2D()(hidden))
    return x, layers.GlobalAveragePooling2D()(hidden), floats(BATCH, 6, 6, 2)


def lstm(keras):
    x = keras.Input((5,), dtype="int32", name="x")
    # No token repeats, since Keras 3's Adam squares the gradients of repeats before it sums them.
    tokens = np.arange(1, 41, dtype=np.int32).reshape(BATCH, 5) * (np.arange(5) <= ints(BATCH, 1, high=5))
    return x, keras.layers.LSTM(4)(keras.layers.Embedding(41, 3, mask_zero=True)(x)), tokens


def transformer(keras):
    x, layers = keras.Input((4, 6), name="x"), keras.layers
    hidden = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3, use_bias=False)(x, x))
    hidden = layers.LayerNormalization()(hidden + layers.Dense(6)(layers.Dense(8, activation="gelu")(hidden)))
    return x, layers.GlobalAveragePooling1D()(hidden), floats(BATCH, 4, 6)


def embedding(keras):
    x = keras.Input((3,), dtype="int64", name="x")
    rows = keras.layers.Embedding(50, 4)(x)
    return x, keras.layers.Flatten()(rows), np.arange(BATCH * 3).reshape(BATCH, 3) * 2


MODELS = {build.__name__: build for build in (mlp, cnn, lstm, transformer, embedding)}


def classifier(name, package="tf_keras"):
    """The Keras package, a model with the input `x` and the output `logits`, and a batch for it."""
    keras = importlib.import_module(package)
    keras.utils.set_random_seed(0)
    x, features, batch = MODELS[name](keras)
    model = keras.Model(x, keras.layers.Dense(CLASSES, name="logits")(features))
    return keras, model, batch, ints(BATCH, high=CLASSES)


def export(keras, model, batch, folder):
    """As a user would for training elsewhere."""
    if keras.__name__ == "tf_keras":
        return model.save(folder, save_format="tf", include_optimizer=False)
    archive, spec = keras.export.ExportArchive(), [tf.TensorSpec((None, *batch.shape[1:]), batch.dtype, "x")]
    archive.track(model)
    archive.add_endpoint("serve", lambda x: {"logits": model(x)}, spec)
    archive.add_endpoint("train", lambda x: {"logits": model(x, training=True)}, spec)
    archive.write_out(str(folder), verbose=False)


def train_step(keras, model, batch):
    """A module whose `step(x, labels)` trains the model with Keras' Adam, and gives the loss."""
    optimizer, module = keras.optimizers.Adam(0.01), tf.Module()
    optimizer.build(model.trainable_variables)
    module.state = [getattr(v, "_value", v) for v in [*model.variables, *optimizer.variables]]
    module.optimizer = optimizer

    @tf.function(input_signature=[tf.TensorSpec(batch.shape, batch.dtype), tf.TensorSpec([BATCH], tf.int32)])
    def step(x, labels):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        )
        return {"loss": loss}

    module.step = step
    return module
