"""Accumulators, barriers, batching, and Send with Recv."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import data_flow_ops

import jaxops

from oracle import agree, assert_same, built, floats, tf1

raw = tf.raw_ops


@pytest.mark.parametrize(("form", "reduction"), [("", "MEAN"), ("Resource", "SUM")])
def test_dense_accumulator(form, reduction):
    def build():
        def op(name, **arguments):
            return getattr(raw, f"{form}Accumulator{name}")(handle=handle, **arguments)

        create = getattr(raw, f"{form}ConditionalAccumulator")
        handle = create(dtype=tf.float32, shape=[None], reduction_type=reduction)
        count, take = op("NumAccumulated"), op("TakeGradient", num_required=2, dtype=tf.float32)
        stale, fresh = (
            op("ApplyGradient", local_step=step, gradient=floats(2, seed=step)) for step in (3, 4)
        )
        wrong = [op("ApplyGradient", local_step=9, gradient=x) for x in (floats(3), floats(2, 1))]
        start, none = (
            op("SetGlobalStep", new_global_step=3),
            op("TakeGradient", num_required=0, dtype=tf.float32),
        )
        return [start, stale, *wrong, fresh, count, none, take, stale, count]

    agree(build)


@pytest.mark.parametrize("reduction", ["MEAN", "SUM"])
def test_sparse_accumulator(reduction):
    def build():
        q = data_flow_ops.SparseConditionalAccumulator(tf.float32, [4, None], reduction_type=reduction)
        given = [([0, 2], 2, None), ([2, 3], 2, [4, 2]), ([4], 2, None), ([1], 3, None), ([1], 2, [5, 2])]
        applies = [q.apply_grad(at, floats(len(at), width, seed=at[0]), shape) for at, width, shape in given]
        return [*applies, q.num_accumulated(), list(q.take_grad(2))]

    agree(build)


def test_a_take_waits_for_an_apply_of_the_same_run():
    def build():
        q = data_flow_ops.ConditionalAccumulator(tf.float32)
        return [[q.take_grad(2), q.apply_grad(1.0), q.apply_grad(4.0)]]

    assert agree(build)[0][0] == 2.5


@pytest.mark.parametrize("cancel", [False, True])
def test_barrier(cancel):
    def build():
        b = data_flow_ops.Barrier((tf.float32, tf.string), shapes=((2,), ()))
        sizes = [b.ready_size(), b.incomplete_size()]
        return [
            b.insert_many(0, ["a"], floats(1, 2)),
            b.insert_many(0, ["b", "c", "d"], floats(3, 2)),
            b.insert_many(0, ["a"], floats(1, 2)),
            b.insert_many(1, ["c", "a"], ["C", "A"]),
            sizes,
            list(b.take_many(1)),
            b.close(cancel),
            b.insert_many(1, ["e"], ["E"]),
            b.insert_many(1, ["d"], ["D"]),
            sizes,
            list(b.take_many(5)),
            list(b.take_many(1)),
            list(b.take_many(5, allow_small_batch=True)),
        ]

    agree(build)


def batching(timeout):
    x = tf1.placeholder(tf.float32, [None, 2])
    options = {"num_batch_threads": 1, "grad_timeout_micros": 0, "allowed_batch_sizes": [3, 4]}
    (joined,), index, id = raw.Batch(
        in_tensors=[x], max_batch_size=4, batch_timeout_micros=timeout, **options
    )
    y = raw.Unbatch(batched_tensor=joined * 2, batch_index=index, id=id, timeout_micros=10**7)
    return x, joined, y, raw.UnbatchGrad(original_input=joined, batch_index=index, grad=y, id=id)


def test_a_lone_run_is_padded_when_its_time_is_up():
    def build():
        x, *results = batching(1000)
        return [(results, {x: floats(size, 2)}) for size in (2, 4, 5)]

    agree(build)


def test_concurrent_runs_share_a_batch():
    graph, (x, *fetches) = built(lambda: batching(10**7))
    inputs = [floats(1, 2), floats(3, 2)]
    with jaxops.Session(graph) as session, ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda value: session.run(fetches, {x: value}), inputs))
    assert sorted(len(joined) for joined, _, _ in results) == [0, 4]
    for value, (joined, y, gradient) in zip(inputs, results):
        assert_same(y, value * 2)
        assert_same(gradient, joined * 2)


def test_send_and_receive():
    def build():
        device = "/job:localhost/replica:0/task:0/device:CPU:0"
        ends = {"send_device": device, "recv_device": device, "send_device_incarnation": 1}
        received = [raw.Recv(tensor_type=tf.int32, tensor_name=name, **ends) for name in "ab"]
        return [[*received, *(raw.Send(tensor=np.int32([ord(n)]), tensor_name=n, **ends) for n in "ba")]]

    assert agree(build)[0][:2] == [97, 98]
