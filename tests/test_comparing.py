import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops.kernels import registry

from oracle import assert_same, built, floats, tf1

X = floats(2, 4, 6)


class Transformer(tf.Module):
    def __init__(self):
        self.blocks = [
            {w: tf.Variable(floats(6, 6, seed=f"{i}{w}") / 3, name=f"block_{i}/{w}") for w in "qkvo"}
            for i in range(3)
        ]

    @tf.function
    def pool(self, weights, x):
        return tf.reduce_sum(x * weights, 1), tf.reduce_max(x, 1)

    @tf.function(input_signature=[tf.TensorSpec([None, 4, 6])])
    def __call__(self, x):
        for index, block in enumerate(self.blocks):
            with tf.name_scope(f"encoder/block_{index}"):
                scores = tf.nn.softmax(tf.matmul(x @ block["q"], x @ block["k"], transpose_b=True))
                x = tf.add(x, tf.nn.relu(scores @ (x @ block["v"]) @ block["o"]), name="sum")
        return dict(zip(["mean", "top"], self.pool(tf.sigmoid(x), x)))


def block(params, x, activation=jax.nn.relu):
    w = {name.rpartition("/")[2]: value for name, value in params.items()}
    return x + activation(jax.nn.softmax(x @ w["q"] @ (x @ w["k"]).mT) @ (x @ w["v"]) @ w["o"])


def buggy(params, x):
    return block(params, x, jax.nn.gelu)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    module, folder = Transformer(), tmp_path_factory.mktemp("transformer")
    tf.saved_model.save(module, folder, module.__call__)
    return folder


def test_a_transformer_is_ported_block_by_block(folder):
    model = jaxops.load(folder)

    def outputs_and_gradients(replace):
        f = jaxops.convert(model, replace=replace)
        total = lambda params: sum(y.sum() for y in f(f.state.replace(params=params), x=X)[0].values())  # noqa: E731
        return jax.tree.leaves((f(f.state, x=X)[0], jax.jit(jax.grad(total))(f.state.params)))

    wanted, ported = outputs_and_gradients({}), {}
    steps = {f"encoder/block_{i}": block for i in (1, 0, 2)} | {
        "pool": lambda _, w, x: ((w * x).sum(1), x.max(1))
    }
    for key, function in steps.items():
        ported[key] = function
        for got, want in zip(outputs_and_gradients(ported), wanted, strict=True):
            assert_same(got, want, 1e-4)
    assert jaxops.diff(model, replace=ported, gradients=True) is None
    assert not np.allclose(outputs_and_gradients({"block_1": buggy})[0], wanted[0], 1e-3)


def test_a_planted_bug_is_found_at_its_node(folder):
    f = jaxops.convert(jaxops.load(folder), replace={"block_0": block, "block_1": buggy, "block_2": buggy})
    found = jaxops.diff(f, {"x": X})
    assert found.node.endswith("encoder/block_1/sum") and 0.01 < found.error < 0.2

    def detached(params, x):
        return block({**params, "block_2/v": jax.lax.stop_gradient(params["block_2/v"])}, x)

    assert jaxops.diff(folder, {"x": X}, replace={"block_2": detached}) is None
    assert "gradient for 'block_2/v'" in str(
        jaxops.diff(folder, replace={"block_2": detached}, gradients=True)
    )


def test_bad_replacements_are_explained(folder):
    model = jaxops.load(folder)
    with pytest.raises(jaxops.errors.NotFoundError, match="did you mean 'block_"):
        jaxops.convert(model, replace={"blok_1": block})
    with pytest.raises(jaxops.errors.InvalidArgumentError, match="gave 1 outputs"):
        (f := jaxops.convert(model, replace={"pool": lambda _, w, x: x}))(f.state, x=X)


def test_a_faulty_kernel_is_found_against_tensorflow(folder, monkeypatch):
    assert jaxops.diff(folder, gradients=True) is None
    faulty = dataclasses.replace(registry.find("Sigmoid"), function=lambda x: jnp.tanh(x))
    monkeypatch.setitem(registry._kernels, "Sigmoid", faulty)
    assert jaxops.diff(folder, {"x": X}).op == "Sigmoid"


def test_the_commands(folder, command, tmp_path, monkeypatch):
    said = " ".join(command("inspect", folder, "--part", "encoder/block_1").split())
    assert "param block_1/q" in said and "encoder/block_0/sum:0 float32 output" in said
    assert "No node differs from TensorFlow" in command("diff", folder)
    (tmp_path / "mine.py").write_text("def same(params, x):\n    return x\n")
    monkeypatch.chdir(tmp_path)
    assert "block_2/sum" in command("diff", folder, "--replace", "block_2=mine:same", fails=True)


def test_an_op_that_we_lack_runs_in_tensorflow_on_request(monkeypatch):
    graph, name = built(lambda: tf.exp(tf.strings.to_number(tf1.placeholder(tf.string, [1], "x"))))
    registry.all_kernels()
    monkeypatch.delitem(registry._kernels, "StringToNumber")
    with pytest.raises(jaxops.errors.UnimplementedError, match="fallback=True"):
        jaxops.Session(graph).run(name, {"x": ["0"]})
    session = jaxops.Session(graph, fallback=True)
    assert session.run(name, {"x": ["0"]}) == [1]
    with pytest.raises(jaxops.errors.InvalidArgumentError, match="StringToNumber"):
        session.run(name, {"x": ["zero"]})
    graph, name = built(lambda: tf.raw_ops.Fact())
    assert jaxops.Session(graph, fallback=True).run(name)
