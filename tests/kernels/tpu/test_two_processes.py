import os
import socket
import subprocess
import sys

import numpy as np
import tensorflow as tf

from oracle import assert_same, floats, tf1

WORKER = """
import sys
import jax, numpy as np, jaxops

folder, address, rank = sys.argv[1], f"127.0.0.1:{sys.argv[2]}", int(sys.argv[3])
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
session = jaxops.Session(jaxops.load_graph(f"{folder}/graph.pb"), mesh="data")
session.run("init")
for _ in range(3):
    session.run("train", {"x:0": np.split(np.load(f"{folder}/x.npy"), 2)[rank]})
np.save(f"{folder}/weights_{rank}.npy", session.run("weights:0"))
"""


def training(replicas):
    with tf.Graph().as_default() as graph:
        x, weights = tf1.placeholder(tf.float32, [None, 3], "x"), tf.Variable(floats(3, 1))
        optimizer = tf1.train.MomentumOptimizer(0.05, 0.9)

        def step(x):
            loss = tf.reduce_mean((tf.tanh(x @ weights) - x[:, :1]) ** 2)
            return (tf1.tpu.CrossShardOptimizer(optimizer) if replicas else optimizer).minimize(loss)

        tf.group(tf1.tpu.batch_parallel(step, [x], replicas) if replicas else step(x), name="train")
        tf.identity(weights, "weights")
        tf1.global_variables_initializer()
    return graph


def test_eight_replicas_on_two_processes_match_one_device(tmp_path):
    x = floats(16, 3)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "graph.pb").write_bytes(training(8).as_graph_def().SerializeToString())
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4"}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, str(port), rank], env=environment)
        for rank in "01"
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    with tf1.Session(graph=training(0)) as theirs:
        for target in ("init", "train", "train", "train"):
            theirs.run(target, {"x:0": x})
        for rank in "01":
            assert_same(np.load(tmp_path / f"weights_{rank}.npy"), theirs.run("weights:0"), 1e-5)
