import pytest
import tensorflow as tf

import jaxops

from oracle import assert_same, tf_session


@pytest.fixture
def scope():
    return jaxops.Scope.new_root_scope()


def _name(item):
    return item.output().name if isinstance(item, jaxops.Op) and item.num_outputs else item.name


@pytest.fixture
def both(scope):
    """Runs the scope's graph here, after a round trip through bytes, and in TensorFlow, and compares them."""

    def run(fetches, feeds=None):
        names = tf.nest.map_structure(_name, fetches)
        feeds = {_name(key): value for key, value in (feeds or {}).items()}
        init, data = scope.graph.initializer().name, scope.graph.as_graph_def().SerializeToString()
        with tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(tf.compat.v1.GraphDef.FromString(data), name="")
        results = []
        for session in (
            jaxops.Session(scope.graph),
            jaxops.Session(jaxops.load_graph(data)),
            tf_session(graph),
        ):
            with session:
                session.run(init)
                results.append(session.run(names, feeds))
        for *ours, theirs in zip(*map(tf.nest.flatten, results), strict=True):
            for got in ours if theirs is not None else ():
                assert_same(got, theirs)
        return results[0]

    return run
