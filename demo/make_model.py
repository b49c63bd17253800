"""Trains the demo's model with TensorFlow, and writes it with a few inputs: `python demo/make_model.py`.

The model tells which of three spiral arms a point lies on.
"""

import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

HERE = Path(__file__).parent
ARMS = ["red", "green", "blue"]


def spiral(arm: np.ndarray, radius: np.ndarray) -> np.ndarray:
    angle = 2 * np.pi * arm / len(ARMS) + 4 * radius
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1).astype(np.float32)


class Classifier(tf.Module):
    def __init__(self) -> None:
        self.hidden = tf.Variable(tf.random.normal([2, 32], stddev=2.0), name="hidden/kernel")
        self.bias = tf.Variable(tf.random.normal([32]), name="hidden/bias")
        self.head = tf.Variable(tf.zeros([32, len(ARMS)]), name="head/kernel")

    def logits(self, points: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(points @ self.hidden + self.bias) @ self.head

    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="points")])
    def probabilities(self, points: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": tf.nn.softmax(self.logits(points))}

    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="points")])
    def classify(self, points: tf.Tensor) -> dict[str, tf.Tensor]:
        found = tf.nn.softmax(self.logits(points))
        return {"arm": tf.gather(ARMS, tf.argmax(found, 1)), "confidence": tf.reduce_max(found, 1)}


def main() -> None:
    tf.random.set_seed(0)
    generator, model = np.random.default_rng(0), Classifier()
    arms = generator.integers(len(ARMS), size=600)
    points = spiral(arms, generator.uniform(0.1, 1, 600))
    for _ in range(1500):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(arms, model.logits(points)))
        for variable, gradient in zip(model.variables, tape.gradient(loss, model.variables)):
            variable.assign_sub(0.1 * gradient)
    shutil.rmtree(HERE / "model", ignore_errors=True)
    signatures = {"serving_default": model.probabilities, "classify": model.classify}
    tf.saved_model.save(model, HERE / "model", signatures)
    np.savez(HERE / "inputs.npz", points=spiral(np.arange(3), np.array([0.4, 0.6, 0.8])))


if __name__ == "__main__":
    main()
