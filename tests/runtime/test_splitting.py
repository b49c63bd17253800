import jax
import numpy as np
import pytest
import tensorflow as tf

import jaxops

from oracle import assert_same, floats, stages


def example(words, age):
    features = {"words": {"bytes_list": {"value": words}}, "age": {"float_list": {"value": [age]}}}
    return tf.train.Example(features={"feature": features}).SerializeToString()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module, folder = tf.Module(), tmp_path_factory.mktemp("examples")
    module.rows = tf.Variable(floats(7, 3), name="rows")
    module.codes = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([30, 10], [1.5, 2.5]), -1.0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(examples):
        spec = {"words": tf.io.VarLenFeature(tf.string), "age": tf.io.FixedLenFeature([1], tf.float32)}
        found = tf.io.parse_example(examples, spec)
        ids = found["words"].with_values(tf.strings.to_hash_bucket_fast(found["words"].values, 2**62) % 7)
        y = tf.nn.safe_embedding_lookup_sparse(module.rows, ids) * found["age"]
        return {"y": y, "text": tf.as_string(y)}

    look_up = tf.function(
        lambda key: {"y": module.codes.lookup(key) * 2}, input_signature=[tf.TensorSpec([None], tf.int32)]
    )
    tf.saved_model.save(module, folder, {"serving_default": serve, "look_up": look_up})
    return folder


def test_a_model_of_examples_is_jitted_and_differentiated(saved):
    theirs = tf.saved_model.load(saved)
    preprocess, f = jaxops.split(jaxops.load(saved).signatures["serving_default"])
    for batch in ([example([b"a", b"b"], 2), example([], 3)], [example([b"c"], 1)] * 3):
        with tf.GradientTape() as tape:
            wanted = theirs.signatures["serving_default"](examples=batch)["y"]
        features = preprocess(examples=batch)
        outputs, _ = jax.jit(f)(f.state, features)
        assert list(outputs) == ["y"]
        assert_same(outputs["y"], wanted.numpy())

        def total(params, features):
            return f(f.state.replace(params=params), **features)[0]["y"].sum()

        gradient = tf.convert_to_tensor(tape.gradient(wanted, theirs.rows)).numpy()
        assert_same(jax.jit(jax.grad(total))(f.state.params, features)["rows"], gradient)


def test_a_constant_table_of_numbers_compiles(saved):
    model = jaxops.load(saved)
    signature = model.signatures["look_up"]
    f = jaxops.convert(signature)
    assert jax.jit(f)(f.state, key=np.int32([10, 20, 30]))[0]["y"].tolist() == [5, -2, 3]
    assert stages(model.session, signature.outputs["y"].name, [signature.inputs["key"].name]) == ["device"]


def test_a_bare_graph_is_split_at_named_tensors_with_its_train_op():
    with tf.Graph().as_default() as graph:
        words = tf.compat.v1.placeholder(tf.string, [2], name="words")
        counts = tf.compat.v1.get_variable("counts", initializer=tf.zeros(4))
        seen = tf.reduce_sum(tf.one_hot(tf.strings.to_hash_bucket_fast(words, 4), 4), 0, name="seen")
        counts.assign_add(seen, name="count")
        first = tf.compat.v1.global_variables_initializer()
    with tf.compat.v1.Session(graph=graph) as theirs:
        wanted = theirs.run(seen, {words: ["to", "be"]})
    with jaxops.Session(jaxops.load_graph(graph.as_graph_def().SerializeToString())) as session:
        session.run(first.name)
        preprocess, f = jaxops.split(
            session, inputs="words:0", outputs=["words:0", "seen:0"], targets="count"
        )
        outputs, state = jax.jit(f)(f.state, preprocess(["to", "be"]))
    np.testing.assert_array_equal(outputs, [wanted])
    np.testing.assert_array_equal(state.params["counts"], wanted)
