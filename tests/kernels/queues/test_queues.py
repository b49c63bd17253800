import concurrent.futures
import contextlib
import time

import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors, raw_ops
from jaxops.formats.records import write_records

from op_coverage import compared_with
from oracle import agree, floats, imported, outcome, strings, tf_session

ops, tf1 = tf.raw_ops, tf.compat.v1
TYPES = [tf.int64, tf.string]


@pytest.mark.parametrize("suffix", ["", "V2"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("FIFOQueue", {"component_types": TYPES, "shapes": [[], [2]]}),
        ("FIFOQueue", {"component_types": TYPES}),
        ("PaddingFIFOQueue", {"component_types": TYPES, "shapes": [[], [None]]}),
        ("PriorityQueue", {"component_types": TYPES[1:], "shapes": [[2]]}),
        (
            "RandomShuffleQueue",
            {"component_types": TYPES, "shapes": [[], [2]], "min_after_dequeue": 2, "seed": 3, "seed2": -4},
        ),
    ],
)
def test_queues(suffix, kind, options):
    def build():
        queue = getattr(ops, kind + suffix)(**options)

        def op(name, **arguments):
            return getattr(ops, f"Queue{name}{suffix}")(handle=queue, **arguments)

        words = strings(list("abcdefghijklmnopqrstuvwx")).reshape(12, 2)
        fill = op("EnqueueMany", components=[np.arange(12) % 3, words])
        one, state = op("Dequeue", component_types=TYPES), [op("Size"), op("IsClosed")]
        many, rest = (op(name, n=9, component_types=TYPES) for name in ("DequeueMany", "DequeueUpTo"))
        return [
            *(op("Enqueue", components=[np.int64(1), ["long", "er", "one"]]), fill, one, state),
            *(op("DequeueMany", n=0, component_types=TYPES), many, op("Close"), op("Close"), fill, state),
            # A closed PriorityQueue in TensorFlow drops a last, short batch.
            *(() if kind == "PriorityQueue" else (many, rest, rest, one, state)),
        ]

    agree(build)


def test_nodes_that_share_a_queue_must_agree():
    def build():
        first, same, other = (
            ops.FIFOQueueV2(component_types=[tf.float32], capacity=n, shared_name="q") for n in (2, 2, 3)
        )
        fill = ops.QueueEnqueueV2(handle=first, components=[1.0])
        fake = ops.FakeQueue(resource=same)
        take = ops.QueueDequeue(handle=fake, component_types=[tf.float32])
        return [fill, fake, ops.QueueSize(handle=fake), take, ops.QueueSizeV2(handle=other)]

    *_, size, taken, error = agree(build)
    assert size == 1 and taken == [1.0] and "capacity" in str(error)


def test_a_queue_keeps_its_own_copy():
    queue, value = (
        raw_ops.FIFOQueueV2(component_types=[np.float32], shared_name="copied"),
        np.ones(2, np.float32),
    )
    raw_ops.QueueEnqueueV2(handle=queue, components=[value])
    value[:] = 0
    assert raw_ops.QueueDequeueV2(handle=queue, component_types=[np.float32])[0].tolist() == [1, 1]


@contextlib.contextmanager
def threads(timeout=20):
    """A session around a queue that holds two, and a function that runs a node in another thread."""
    with tf.Graph().as_default() as graph:
        queue = tf.queue.FIFOQueue(2, tf.int32, shapes=[()])
        queue.enqueue_many([np.arange(5, dtype=np.int32)], name="five")
        queue.enqueue(9, name="nine")
        queue.dequeue_many(5, name="batch")
        queue.dequeue(name="one")
        queue.size(name="size")
        queue.close(name="close")
        queue.close(cancel_pending_enqueues=True, name="cancel")
        ops.Unstage(dtypes=[tf.int32], shared_name="area", name="unstage")
        ops.Stage(values=[4], shared_name="area", name="stage")
    with (
        concurrent.futures.ThreadPoolExecutor(4) as pool,
        jaxops.Session(imported(graph), timeout=timeout) as session,
    ):
        yield session, lambda name: pool.submit(session.run, name)


def until_size(session, size):
    while session.run("size:0") != size:
        time.sleep(0.001)


def test_a_batch_may_be_larger_than_the_capacity():
    with threads() as (session, start):
        batch, staged = start("batch:0"), start("unstage:0")
        session.run("five")
        session.run("stage")
        assert (batch.result().tolist(), staged.result()) == ([0, 1, 2, 3, 4], 4)


def test_closing_lets_a_waiting_enqueue_finish():
    with threads() as (session, start):
        five = start("five")
        until_size(session, 2)
        close = start("close")
        assert session.run("batch:0").tolist() == [0, 1, 2, 3, 4]
        assert five.result() is close.result() is None
        with pytest.raises(errors.OutOfRangeError):
            session.run("one:0")


def test_closing_can_cancel_a_waiting_enqueue():
    with threads() as (session, start):
        five = start("five")
        until_size(session, 2)
        session.run("cancel")
        assert isinstance(five.exception(), errors.CancelledError)
        assert session.run("one:0") == 0


def test_a_batch_that_cannot_be_finished_loses_nothing():
    with threads() as (session, start):
        session.run("nine")
        batch = start("batch:0")
        until_size(session, 0)
        session.run("close")
        assert isinstance(batch.exception(), errors.OutOfRangeError)
        assert session.run("one:0") == 9
    with threads(timeout=0.01) as (session, start):
        session.run("nine")
        for name in "batch:0", "unstage:0":
            with pytest.raises(errors.DeadlineExceededError):
                session.run(name)
        assert session.run("one:0") == 9


def test_closing_the_session_wakes_those_who_wait():
    with threads() as (session, start):
        session.run("nine")
        batch = start("batch:0")
        until_size(session, 0)
    assert isinstance(batch.exception(), errors.CancelledError)


def test_a_staging_area():
    def build():
        area = {"shared_name": "area", "memory_limit": 20}
        typed = {"dtypes": [tf.float32], **area}
        size = ops.StageSize(**typed)
        puts = [ops.Stage(values=[floats(length)], **area) for length in (1, 2, 6)]
        return [
            *puts,
            size,
            ops.StagePeek(index=1, **typed),
            ops.Unstage(**typed),
            size,
            ops.StageClear(**typed),
            size,
        ]

    agree(build)


@pytest.mark.parametrize("prefix", ["Map", "OrderedMap"])
def test_a_staging_map(prefix):
    def build():
        def op(name, dtypes=(tf.float32, tf.string), **arguments):
            return getattr(ops, prefix + name)(dtypes=dtypes, shared_name="map", **arguments)

        sizes, five = [op("Size"), op("IncompleteSize")], {"key": np.int64(5)}
        half, text = (
            op("Stage", **five, indices=[1], values=["b"]),
            op("Unstage", [tf.string], **five, indices=[1]),
        )
        return [
            *(half, half, sizes, op("Stage", **five, indices=[0], values=[floats(2)]), sizes),
            *(op("Peek", **five, indices=[0, 1]), text, text, sizes),
            tf.nest.flatten(op("UnstageNoKey", [tf.float32], indices=[0])),
            *(sizes, half, op("Clear"), sizes),
        ]

    agree(build)


@pytest.mark.parametrize("op", ["GetSessionHandle", "GetSessionHandleV2"])
@compared_with("tensorflow")
def test_session_tensors(op):
    with tf.Graph().as_default() as graph:
        handle = tf1.placeholder(tf.string, name="handle")
        getattr(ops, op)(value=tf1.placeholder(tf.float32, name="x"), name="keep")
        ops.GetSessionTensor(handle=handle, dtype=tf.float32, name="get")
        ops.GetSessionTensor(handle=handle, dtype=tf.int32, name="mistyped")
        ops.DeleteSessionTensor(handle=handle, name="delete")
    names = [f"keep;{n};/job:localhost/replica:0/task:0/device:CPU:0" for n in range(2)]

    def history(session, handles):
        return [
            np.asarray(outcome(session.run, fetch, {"handle:0": each})).tolist()
            for each in handles
            for fetch in ("get:0", "mistyped:0", "delete", "get:0", "delete")
        ]

    with tf_session(graph) as theirs, jaxops.Session(imported(graph)) as ours:
        wanted, found = ([s.run("keep:0", {"x:0": floats(n)}) for n in (2, 3)] for s in (theirs, ours))
        if op == "GetSessionHandle":  # the second gives TensorFlow's Python the bytes of a C++ object
            assert found == [each.handle.encode() for each in wanted]
        results = history(ours, [found[0], names[1]])
        assert results == history(theirs, names)
    assert results[::5] == [floats(2).tolist(), floats(3).tolist()]


def test_record_input_gives_each_record_once_an_epoch(tmp_path):
    records = [b"%02d" % number for number in range(12)]
    for shard in range(3):
        write_records(tmp_path / f"part{shard}", records[shard::3], compression="GZIP")
    options = {"file_buffer_size": 4, "file_parallelism": 2, "batch_size": 12, "compression_type": "GZIP"}
    first, second = (
        raw_ops.RecordInput(file_pattern=f"{tmp_path}/part*", **options).tolist() for _ in range(2)
    )
    assert (
        sorted(first)
        == sorted(second)
        == records
        == sorted(ops.RecordInput(file_pattern=f"{tmp_path}/part*", **options).numpy())
    )
    assert first != second
