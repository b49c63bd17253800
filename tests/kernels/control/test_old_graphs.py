"""Ops that TensorFlow's Python no longer builds, in graphs old enough for its runtime to take them."""

import time
import warnings

import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import ops, raw_ops

from op_coverage import compared_with
from oracle import assert_same, floats, imported, tf1, tf_session

X = floats(3, 2)


@compared_with("tensorflow")
def agree_in_version_12(build, feeds=None):
    scope = jaxops.Scope.new_root_scope()
    with warnings.catch_warnings(action="ignore"):
        names = [output.name for output in build(scope)]
    old = tf1.GraphDef.FromString(scope.graph.as_graph_def().SerializeToString())
    old.versions.producer, old.versions.min_consumer = 12, 0
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(old, name="")
    with tf_session(graph) as theirs, jaxops.Session(jaxops.load_graph(old.SerializeToString())) as ours:
        for got, want in zip(ours.run(names, feeds), theirs.run(names, feeds), strict=True):
            assert_same(got, want)


@pytest.mark.parametrize("version", ["", "V2"])
def test_tensor_arrays(version):
    def build(scope):
        def op(name, **arguments):
            return getattr(raw_ops, f"TensorArray{name}{version}")(**arguments)

        def array(size):
            return op("", size=ops.constant(size, scope), dtype=np.float32, clear_after_read=False)

        first, second, typed = array(4), array(2), {"dtype": np.float32}
        flow = op("Scatter", handle=first, indices=[2, 0, 1], value=X, flow_in=0.0)
        full = {"handle": first, "flow_in": op("Write", handle=first, index=3, value=X[0], flow_in=flow)}
        gradient = op("Grad", source="g", **full)
        flow = op("Write", handle=gradient, index=1, value=X[1], flow_in=full["flow_in"])
        flow = op("Write", handle=gradient, index=1, value=X[2], flow_in=flow)
        parts = {
            "handle": second,
            "flow_in": op("Split", handle=second, value=X, lengths=[2, 1], flow_in=0.0),
        }
        closed = scope.with_control_dependencies([op("Close", handle=array(1))])
        return [
            op("Gather", indices=[3, 0], **typed, **full),
            op("Read", handle=gradient, index=1, flow_in=flow, **typed),
            *op("Concat", **typed, **parts),
            op("Size", **parts),
            ops.constant(1, closed).output(),
        ]

    agree_in_version_12(build)


def test_packing_an_array_from_a_placeholder():
    def build(scope):
        x = ops.placeholder_v2(scope.with_op_name("x"), dtype=np.float32, shape=[None, 2])
        handle = raw_ops.TensorArray(size=ops.constant(3, scope), dtype=np.float32)
        flow = raw_ops.TensorArrayUnpack(handle=handle, value=x, flow_in=0.0)
        return [raw_ops.TensorArrayPack(handle=handle, flow_in=flow, dtype=np.float32)]

    agree_in_version_12(build, {"x:0": X})


def test_assigning_through_a_debug_reference():
    def build(scope):
        variable = ops.variable_v2(scope, shape=[3, 2], dtype=np.float32)
        assigned = raw_ops.Assign(ref=variable, value=X)
        return [raw_ops.AssignAdd(ref=raw_ops.DebugGradientRefIdentity(input=assigned), value=X)]

    agree_in_version_12(build)


@compared_with("tensorflow")
def test_python_functions_and_the_clock():
    def square(x):
        return x * x

    with tf.Graph().as_default() as graph:
        calls = [tf1.py_func(square, [X], tf.float32, stateful) for stateful in (True, False)]
        calls.append(tf.py_function(square, [X], tf.float32))
        names = [tensor.name for tensor in (*calls, tf.timestamp())]
    session, start = jaxops.Session(imported(graph), py_funcs={c.op.name: square for c in calls}), time.time()
    with tf_session(graph) as theirs:
        *wanted, earlier = theirs.run(names)
    *found, later = session.run(names)
    assert_same(found, wanted)
    assert later.dtype == earlier.dtype and start - 1 <= earlier <= later + 1 <= time.time() + 2
