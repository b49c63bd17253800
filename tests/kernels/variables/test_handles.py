import numpy as np
import pytest
import tensorflow as tf

from jaxops import errors

from oracle import agree, floats, strings, tf1

ops = tf.raw_ops


def test_the_life_of_a_resource():
    def build():
        handle = ops.VarHandleOp(dtype=tf.float32, shape=None, shared_name="v")
        read, ready = (
            ops.ReadVariableOp(resource=handle, dtype=tf.float32),
            ops.VarIsInitializedOp(resource=handle),
        )
        return [
            ready,
            read,
            ops.AssignVariableOp(resource=handle, value=floats(2)),
            ops.AssignAddVariableOp(resource=handle, value=floats(2, seed=1)),
            ops.AssignSubVariableOp(resource=handle, value=floats(2, seed=2)),
            ops.AssignAddVariableOp(resource=handle, value=floats(3)),
            ops.AssignVariableOp(resource=handle, value=floats(3), validate_shape=True),
            ops.DisableCopyOnRead(resource=handle),
            [ready, read, ops.VariableShape(input=handle)],
            ops.AssignVariableOp(resource=handle, value=floats(3, 1)),
            read,
            ops.DestroyResourceOp(resource=handle),
            ready,
            ops.DestroyResourceOp(resource=handle, ignore_lookup_error=False),
        ]

    assert isinstance(agree(build)[1], errors.FailedPreconditionError)


@pytest.mark.parametrize("op", ["Variable", "VariableV2"])
def test_the_life_of_a_reference(op):
    def build():
        ref = getattr(ops, op)(shape=[2], dtype=tf.float32)
        ready, read = ops.IsVariableInitialized(ref=ref), tf.identity(ref)
        return [
            ready,
            read,
            ops.Assign(ref=ref, value=floats(2)),
            ops.AssignAdd(ref=ops.RefIdentity(input=ref), value=floats(2, seed=1)),
            ops.AssignSub(ref=ref, value=floats(2, seed=2)),
            [ready, read],
        ]

    agree(build)


def test_variables_hold_strings():
    def build():
        variable = tf1.Variable(strings(["a"]), use_resource=True)
        return [variable.initializer, variable.assign(["b"]).op, variable.read_value()]

    assert agree(build)[-1].tolist() == [b"b"]


@pytest.mark.parametrize("resource", [False, True])
def test_a_counter_stops_at_its_limit(resource):
    def build():
        counter = tf1.Variable(np.int64(1), use_resource=resource)
        count = tf1.count_up_to(counter, 3)
        return [counter.initializer, count, count, count, counter.read_value()]

    assert isinstance(agree(build)[3], errors.OutOfRangeError)


def test_a_temporary_variable_is_new_in_each_run():
    def build():
        ref = ops.Assign(
            ref=ops.TemporaryVariable(shape=[2], dtype=tf.float32, var_name="t"), value=floats(2)
        )
        return [ops.DestroyTemporaryVariable(ref=ops.AssignAdd(ref=ref, value=floats(2)), var_name="t")] * 2

    agree(build)
