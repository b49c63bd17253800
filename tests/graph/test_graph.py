import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import Variable, ops
from jaxops.errors import FailedPreconditionError, InvalidArgumentError

from oracle import imported, tf1


@pytest.fixture(scope="module")
def loaded():
    with tf.Graph().as_default() as graph:
        x = tf1.placeholder(tf.float32, [None, 4, 4, 1], "x")
        first = tf.constant([1.5, 2], name="first")
        with tf1.colocate_with(first), tf.control_dependencies([first]):
            tf.raw_ops.MaxPool(input=x, ksize=[1, 2, 2, 1], strides=[1] * 4, padding="SAME", name="pool")
        tf.raw_ops.Bucketize(input=x, boundaries=[0.5], name="buckets")
        tf.raw_ops.FIFOQueueV2(component_types=[tf.int32], shapes=[[2]], name="queue")
        tf.identity(tf.cond(first[0] > 0, lambda: tf.nn.leaky_relu(x, 0.25), lambda: x), "y")
        tf.function(lambda: tf.constant(1))()
    return imported(graph)


def test_an_op_describes_its_node(loaded):
    pool, first, queue = map(loaded.operation, ["pool", "first", "queue"])
    assert (pool.graph, pool.op_type, pool.inputs) == (loaded, "MaxPool", [loaded.tensor("x:0")])
    assert (pool.num_inputs, pool.num_outputs, pool.num_control_inputs, first.num_control_outputs) == (1,) * 4
    assert (pool.colocation_ops, first.control_outputs, first.colocation_ops) == ([first], [pool], [])
    assert len({pool, loaded.operation("pool"), first}) == 2
    assert (pool.string_attribute("padding"), pool.data_type_attribute("T")) == ("SAME", np.float32)
    assert (pool.long_array_attribute("ksize"), queue.long_attribute("capacity")) == ([1, 2, 2, 1], -1)
    assert pool.string_array_attribute("_class") == ["loc:@first"]
    assert queue.data_type_array_attribute("component_types") == [np.int32]
    assert loaded.operation("x").shape_attribute("shape") == (None, 4, 4, 1)
    assert loaded.operation("buckets").float_array_attribute("boundaries") == [0.5]
    assert first.tensor_attribute("value").tolist() == [1.5, 2]
    for getter, name in [
        ("long", "padding"),
        ("boolean_array", "ksize"),
        ("float", "_class"),
        ("boolean", "no"),
    ]:
        with pytest.raises(ValueError, match=name):
            getattr(pool, f"{getter}_attribute")(name)


@pytest.mark.parametrize("file", ["graph.pb", "graph.pbtxt"])
def test_saving_loses_nothing(loaded, tmp_path, file):
    loaded.save(tmp_path / file)
    assert jaxops.load_graph(tmp_path / file).as_graph_def() == loaded.as_graph_def()


def test_a_part_keeps_what_its_outputs_need(loaded):
    part = loaded.as_graph_def(["y:0"])
    assert "pool" not in {node.name for node in part.node} and len(part.library.function) == 2
    assert jaxops.Session(jaxops.Graph(part)).run("y:0", {"x:0": -np.ones((1, 4, 4, 1))}).max() == -0.25


def test_a_session_sees_nodes_added_to_a_loaded_graph(loaded):
    graph = jaxops.Graph(loaded.as_graph_def())
    with jaxops.Session(graph) as session:
        session.run("first:0")
        total = ops.sum(graph.tensor("first:0") * 2, 0, jaxops.Scope(graph).with_op_name("first"))
        assert (total.name, session.run(total.output())) == ("first_1", 7)


def test_variables(scope, both):
    a = Variable([1.0, 2.0], scope, name="a")
    b = Variable(a * 2 + 1, name="a", trainable=False)
    assert [variable.handle.op.name for variable in scope.graph.variables] == ["a", "a_1"]
    assert [x.tolist() for x in both([b.assign_sub(a), a])] == [[2, 3], [1, 2]]
    with jaxops.Session(scope.graph) as session:
        session.run(b.initializer)
        assert session.run(b).tolist() == [3, 5]
        with pytest.raises(FailedPreconditionError, match="'a'"):
            session.run(a)
    with pytest.raises(InvalidArgumentError, match="must be equal"):
        a.assign([1.0])
