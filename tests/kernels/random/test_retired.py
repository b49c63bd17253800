import numpy as np
import pytest
import tensorflow as tf

import jaxops

from oracle import assert_same, floats, tf1, tf_session


@pytest.mark.parametrize(
    ("op", "inputs", "types"),
    [
        ("RandomCrop", [floats(6, 7, 2), np.int64([3, 2])], {"T": "DT_FLOAT"}),
        ("RandomCrop", [floats(6, 7, 2), np.int64([3, 7])], {"T": "DT_FLOAT"}),
        ("RandomPoisson", [np.int32([3]), np.float32([2, 30])], {"S": "DT_INT32", "dtype": "DT_FLOAT"}),
    ],
)
def test_retired_ops_follow_tensorflow_in_an_old_graph(op, inputs, types):
    graph_def = tf1.GraphDef(versions={"producer": 7})
    for name, value in zip("ab", inputs):
        tensor = tf.make_tensor_proto(value)
        graph_def.node.add(
            name=name, op="Const", attr={"value": {"tensor": tensor}, "dtype": {"type": tensor.dtype}}
        )
    attrs = {name: {"type": dtype} for name, dtype in types.items()}
    graph_def.node.add(name="op", op=op, input=["a", "b"], attr={"seed": {"i": 5}, **attrs})
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    with (
        tf_session(graph) as theirs,
        jaxops.Session(jaxops.load_graph(graph_def.SerializeToString())) as ours,
    ):
        for _ in range(4):
            assert_same(ours.run("op:0"), theirs.run("op:0"))


def test_the_first_stateful_normal_reads_its_algorithm_from_the_variable():
    with tf.Graph().as_default() as graph:
        state = tf.Variable(np.int64([1, 5, 6, 7]))
        tf.raw_ops.StatefulStandardNormalV2(resource=state.handle, algorithm=1, shape=[3], name="op")
        names = [state.initializer.name, "op:0", "op:0", state.read_value().name]
    graph_def = graph.as_graph_def()
    graph_def.versions.producer = 28
    (node,) = (node for node in graph_def.node if node.name == "op")
    node.op = "StatefulStandardNormal"
    del node.input[1]
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    with (
        tf_session(graph) as theirs,
        jaxops.Session(jaxops.load_graph(graph_def.SerializeToString())) as ours,
    ):
        for session in (theirs, ours):
            session.run(names[0])
        for name in names[1:]:
            assert_same(ours.run(name), theirs.run(name))
