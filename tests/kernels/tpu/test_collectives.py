"""Collectives with one node per device, against TensorFlow on four CPU devices."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import jaxops

from oracle import assert_same, built, floats, imported, tf1

raw, X = tf.raw_ops, floats(4, 4, 2)
KEYS = {"group_size": 4, "group_key": 7, "instance_key": 3}
V2 = {**KEYS, "ordering_token": []}


def v3(rank):
    communicator = raw.CollectiveInitializeCommunicator(group_key=7, rank=rank, group_size=4)
    return {"communicator": communicator, "group_assignment": tf.zeros([0], tf.int32)}


def in_pairs(x, rank):
    size, key = raw.CollectiveAssignGroupV2(group_assignment=[[0, 2], [1, 3]], device_index=rank, base_key=5)
    keys = {**V2, "group_size": size, "group_key": key, "instance_key": 3 + rank % 2}
    return raw.CollectiveReduceV2(input=x, merge_op="Max", final_op="Id", **keys)


MEMBERS = {
    "reduce": lambda x, rank: raw.CollectiveReduce(
        input=x, merge_op="Add", final_op="Div", subdiv_offsets=[0], **KEYS
    ),
    "product": lambda x, rank: raw.CollectiveReduceV2(input=x, merge_op="Mul", final_op="Id", **V2),
    "pairs": in_pairs,
    "gather": lambda x, rank: raw.CollectiveGather(input=x, shape=[16, 2], **KEYS),
    "gather-2": lambda x, rank: raw.CollectiveGatherV2(input=x, **V2),
    "broadcast": lambda x, rank: (
        raw.CollectiveBcastSend(input=x, shape=[4, 2], **KEYS)
        if rank == 2
        else raw.CollectiveBcastRecv(T=tf.float32, shape=[4, 2], **KEYS)
    ),
    "broadcast-2": lambda x, rank: (
        raw.CollectiveBcastSendV2(input=x, **KEYS)
        if rank == 1
        else raw.CollectiveBcastRecvV2(T=tf.float32, shape=[4, 2], **KEYS)
    ),
}


def per_device(member):
    outputs = []
    for rank in (2, 0, 3, 1):
        with tf.device(f"/CPU:{rank}"):
            outputs.append(member(tf.constant(X[rank]), rank))
    return [outputs[at] for at in (1, 3, 0, 2)]


@pytest.mark.parametrize("name", MEMBERS)
def test_agrees_with_tensorflow(name):
    with tf.Graph().as_default() as graph:
        outputs = [output.name for output in per_device(MEMBERS[name])]
    config = tf1.ConfigProto(
        device_count={"CPU": 4}, inter_op_parallelism_threads=8, use_per_session_threads=True
    )
    config.operation_timeout_in_ms, config.graph_options.rewrite_options.disable_meta_optimizer = 20_000, True
    with tf1.Session(graph=graph, config=config) as theirs:
        assert_same(jaxops.Session(imported(graph)).run(outputs), theirs.run(outputs))


@pytest.mark.parametrize(
    ("member", "wanted"),
    [
        (
            lambda x, rank: raw.NcclAllReduce(input=x, reduction="max", num_devices=4, shared_name="a"),
            [X.max(0)] * 4,
        ),
        (
            lambda x, rank: raw.CollectiveReduceScatterV2(input=x, merge_op="Add", final_op="Div", **V2),
            X.mean(0)[:, None],
        ),
        (
            lambda x, rank: raw.CollectiveReduceScatterV2(input=x, merge_op="Min", final_op="Id", **V2),
            X.min(0)[:, None],
        ),
        (lambda x, rank: raw.CollectiveReduceV3(input=x, reduction="Min", **v3(rank)), [X.min(0)] * 4),
        (lambda x, rank: raw.CollectiveAllToAllV3(input=x, **v3(rank)), X.swapaxes(0, 1)),
        (lambda x, rank: raw.CollectiveAllToAllV2(input=x, **V2), X.swapaxes(0, 1)),
        (lambda x, rank: raw.NcclReduce(input=[x, X[0]], reduction="prod"), X * X[0]),
        (lambda x, rank: raw.NcclBroadcast(input=x, shape=[4, 2]), X),
    ],
)
def test_the_ops_that_tensorflows_session_cannot_run_on_cpus(member, wanted):
    graph, outputs = built(lambda: per_device(member))
    assert_same(jaxops.Session(graph).run(outputs), wanted)


def test_one_member_runs_along_the_callers_axis_but_not_alone():
    graph, outputs = built(lambda: per_device(MEMBERS["reduce"]))
    with pytest.raises(jaxops.errors.FailedPreconditionError, match="4 members, but 1"):
        jaxops.Session(graph).run(outputs[0])
    f = jaxops.convert(graph, inputs=["Const:0"], outputs=[outputs[2]])
    assert_same(jax.vmap(lambda x: f(f.state, x)[0][0], axis_name="replica")(X), np.stack([X.mean(0)] * 4))
