"""An input pipeline built with tf.data, run there and here: `python -m benchmarks.pipeline`.

TFRecord -> parse -> shuffle -> batch -> prefetch, with the parse before or after the batch. Both sides run
the same graph through a Session, each in a process of its own.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RECORDS, BATCH, SHUFFLED, ROUNDS = 50_000, 256, 10_000, 3
ORDERS = ("parse, then batch", "batch, then parse")


def _write(path: Path, count: int) -> None:
    """Examples of 16 floats, 4 ids, a label and a word."""
    from jaxops.formats.records import write_records
    from jaxops.schema import messages

    random = np.random.default_rng(0)

    def example() -> bytes:
        features = {
            "x": {"float_list": {"value": random.normal(size=16)}},
            "ids": {"int64_list": {"value": random.integers(100_000, size=4)}},
            "label": {"int64_list": {"value": [random.integers(10)]}},
            "word": {"bytes_list": {"value": [b"word%d" % random.integers(1000)]}},
        }
        return messages.Example(features={"feature": features}).SerializeToString()

    distinct = [example() for _ in range(5000)]
    write_records(path, (distinct[at % len(distinct)] for at in range(count)))


def _graph(order: str) -> bytes:
    import tensorflow as tf

    features = {
        "x": tf.io.FixedLenFeature([16], tf.float32),
        "ids": tf.io.FixedLenFeature([4], tf.int64),
        "label": tf.io.FixedLenFeature([], tf.int64),
        "word": tf.io.FixedLenFeature([], tf.string),
    }

    def parsed(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(lambda records: tf.io.parse_example(records, features), tf.data.AUTOTUNE)

    with tf.Graph().as_default() as graph:
        dataset = tf.data.TFRecordDataset(tf.compat.v1.placeholder(tf.string, [], "path"))
        if order == ORDERS[0]:
            dataset = parsed(dataset).shuffle(SHUFFLED, seed=1).batch(BATCH)
        else:
            dataset = parsed(dataset.shuffle(SHUFFLED, seed=1).batch(BATCH))
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset.prefetch(tf.data.AUTOTUNE))
        tf.group(iterator.initializer, name="start")
        tf.identity_n(tf.nest.flatten(iterator.get_next()), name="batch")
    return graph.as_graph_def().SerializeToString()


def _consume(side: str, graph_path: str, records: str, rounds: int) -> dict[str, float]:
    """The best rate of some passes over a file, this process's peak memory, and a checksum of the order."""
    if side == "jaxops":
        import jaxops

        session, ended = jaxops.Session(jaxops.load_graph(graph_path)), jaxops.errors.OutOfRangeError
    else:
        import tensorflow as tf

        with tf.Graph().as_default() as graph:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(Path(graph_path).read_bytes()), name="")
        session, ended = tf.compat.v1.Session(graph=graph), tf.errors.OutOfRangeError
    rates = []
    for _ in range(rounds):
        count, checksum, start = 0, 0, time.perf_counter()
        session.run("start", {"path:0": records})
        try:
            while True:
                labels = session.run([f"batch:{at}" for at in range(4)])[1]
                count += len(labels)
                checksum += count * int(labels @ np.arange(len(labels)))
        except ended:
            rates.append(count / (time.perf_counter() - start))
    session.close()
    return {"rate": max(rates), "peak": _peak_mib(), "checksum": checksum}


def _peak_mib() -> float:
    """Linux's `ru_maxrss` starts at the parent's size, so its own high-water mark is read instead."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _in_process(*arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.pipeline", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    print("| Pipeline | jaxops, records/s | tf.data, records/s | Ratio | Peak MiB | At ten times the data |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        graph, small, large = (Path(folder, name) for name in ("graph.pb", "small", "large"))
        _write(small, RECORDS)
        _write(large, 10 * RECORDS)
        for order in ORDERS:
            graph.write_bytes(_graph(order))
            ours, theirs = (_in_process(side, graph, small, ROUNDS) for side in ("jaxops", "tensorflow"))
            assert ours["checksum"] == theirs["checksum"], "the two sides gave different batches"
            peak = _in_process("jaxops", graph, large, 1)["peak"]
            rates = f"{ours['rate']:,.0f} | {theirs['rate']:,.0f} | {ours['rate'] / theirs['rate']:.2f}"
            print(f"| {order} | {rates} | {ours['peak']:.0f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(_consume(*sys.argv[1:4], int(sys.argv[4]))))
    else:
        main()
