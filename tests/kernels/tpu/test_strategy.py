"""Graphs made by TPUStrategy. It is told of cores that do not exist, which is enough to build a graph.

The references are NumPy's, or TensorFlow's for the same model on one device.
"""

import jax
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import jaxops

from oracle import assert_same, built, floats, ints, stages, tf1, tf_session

SUM, MEAN = tf.distribute.ReduceOp.SUM, tf.distribute.ReduceOp.MEAN
HOST = "/job:localhost/replica:0/task:0"


class Cores(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """Stands in for TPUClusterResolver, which asks a metadata server. It has no address to connect to."""

    def __init__(self, count):
        super().__init__(tf.train.ClusterSpec({}), master="")
        coordinates = [[[at, 0, 0, 0] for at in range(count)]]
        self.topology = tf.tpu.experimental.Topology(None, [count, 1, 1, 1], coordinates)
        self.devices = [tf.config.LogicalDevice(f"{HOST}/device:TPU:{at}", "TPU") for at in range(count)]

    def get_tpu_system_metadata(self):
        count = len(self.devices)
        return tf.tpu.experimental.TPUSystemMetadata(count, 1, count, self.topology, self.devices)


def tpu_strategy(count):
    return tf.distribute.TPUStrategy(Cores(count))


def shards(strategy, value, batch=None):
    """If `value` is shorter than `batch`, the last replicas get less, or nothing."""
    count = strategy.num_replicas_in_sync
    if batch:
        parts = [value[at : at + batch // count] for at in range(0, batch, batch // count)]
    else:
        parts = tf.split(value, count)
    return strategy.experimental_distribute_values_from_function(
        lambda context: parts[context.replica_id_in_sync_group]
    )


def gathered(strategy, step, x):
    @tf.function
    def run(x):
        return strategy.gather(strategy.run(step, [shards(strategy, x)]), 0)

    return run(x)


def initializers():
    """No collection has a metric's variables."""
    return [op for op in tf1.get_default_graph().get_operations() if op.type == "AssignVariableOp"]


def last_results(build):
    """What the last of a graph's steps gives, after its variables are initialised."""

    def with_initializer():
        steps = build()
        return [initializers(), *steps]

    graph, steps = built(with_initializer)
    with jaxops.Session(graph) as session:
        return [session.run(step) for step in steps][-1]


def same_as_one_device(build, strategy):
    """`build` takes a strategy and gives a list of steps."""
    with tf.Graph().as_default() as graph, tf_session(graph) as theirs:
        steps = build(tf.distribute.get_strategy())
        theirs.run(initializers())
        wanted = [theirs.run(step) for step in steps][-1]
    found = last_results(lambda: build(strategy()))
    for got, want in zip(tf.nest.flatten(found), tf.nest.flatten(wanted), strict=True):
        assert_same(got, want, 1e-5)


def trainer(strategy, model, optimizer):
    """A step on a global batch, and the metric of its loss."""
    with strategy.scope():
        optimizer.build(model.trainable_weights)
        metric = tf_keras.metrics.Mean()

    def step(x, y):
        with tf.GradientTape() as tape:
            losses = tf.reduce_sum((model(x, training=True) - y) ** 2, 1)
            loss = tf.nn.compute_average_loss(losses)
        optimizer.minimize(loss, model.trainable_weights, tape=tape)
        metric.update_state(losses)
        return loss

    def train(x, y):
        return strategy.reduce(SUM, strategy.run(step, (shards(strategy, x), shards(strategy, y))), None)

    return train, metric


def dense(units, **options):
    return tf_keras.layers.Dense(units, kernel_initializer=first_values, **options)


def first_values(shape, dtype=None):
    return tf.constant(floats(*shape, low=-1, high=1))


def test_steps_of_adam_in_a_loop():
    x, y = floats(3, 6, 3), floats(3, 6, 2)

    def build(strategy):
        with strategy.scope():
            norm = tf_keras.layers.BatchNormalization(synchronized=True)
            model = tf_keras.Sequential(
                [tf_keras.Input(3), dense(2, activation="tanh", use_bias=False), norm]
            )
            optimizer = tf_keras.optimizers.Adam(0.01, jit_compile=False)
        train, metric = trainer(strategy, model, optimizer)

        @tf.function
        def epoch(x, y):
            loss = 0.0
            for at in tf.range(len(x)):
                loss = train(x[at], y[at])
            return loss

        loss = epoch(x, y)
        read = tf.function(lambda: [metric.result(), *map(tf.identity, model.weights + optimizer.variables)])
        return [loss, read()]

    same_as_one_device(build, lambda: tpu_strategy(2))


def test_two_runs_with_a_sparse_gradient():
    def build(strategy):
        with strategy.scope():
            table = tf_keras.layers.Embedding(10, 2, embeddings_initializer=first_values)
            model = tf_keras.Sequential([tf_keras.Input(3, dtype="int32"), table, tf_keras.layers.Flatten()])
            optimizer = tf_keras.optimizers.SGD(0.1, 0.9, jit_compile=False)
        train, _ = trainer(strategy, model, optimizer)

        @tf.function(autograph=False)
        def twice():
            return [train(ints(4, 3, seed=seed), floats(4, 6)) for seed in (0, 1)], 1 * model.weights[0]

        return [twice()]

    same_as_one_device(build, lambda: tpu_strategy(2))


@pytest.mark.parametrize("count", [8, 9], ids=["shard_map", "vmap"])
def test_replicas_communicate(count):
    x = floats(count * 2, 3)

    def build():
        strategy = tpu_strategy(count)

        def step(x):
            context = tf.distribute.get_replica_context()
            return {
                "id": context.replica_id_in_sync_group[None],
                "sum": context.all_reduce(SUM, x),
                "mean": context.all_reduce(MEAN, x),
                "columns": context.all_gather(x, 1),
                "signs": context.all_gather(x > 0, 0),
                "wide": context.all_gather(tf.cast(x, tf.int64) + 2**40, 0),
                "own": 2 * x,
            }

        @tf.function
        def run(x):
            found = strategy.run(step, [shards(strategy, x)])
            reduced = [strategy.reduce(how, found["own"], axis) for how, axis in [(SUM, None), (MEAN, 0)]]
            return {name: strategy.gather(value, 0) for name, value in found.items()}, reduced

        return [run(x)]

    found, (total, mean) = last_results(build)
    parts = x.reshape(count, 2, 3)
    everywhere = {
        "sum": parts.sum(0),
        "mean": parts.mean(0),
        "columns": np.hstack(parts),
        "signs": x > 0,
        "wide": x.astype(np.int64) + 2**40,
    }
    for name, value in everywhere.items():
        assert_same(found[name], np.tile(value, (count, 1)), 1e-5)
    assert found["id"].tolist() == list(range(count))
    assert_same(found["own"], 2 * x)
    assert_same(total, 2 * parts.sum(0), 1e-5)
    assert_same(mean, 2 * x.mean(0), 1e-5)


def test_variables_aggregate_when_written_or_when_read():
    count, x, kinds = 2, floats(4, 3), tf.VariableAggregation
    parts = x.reshape(count, 2, 3)

    def build():
        strategy = tpu_strategy(count)
        with strategy.scope():
            variables = [
                tf.Variable(tf.zeros([2, 3]), False, synchronization=when, aggregation=how)
                for when in (tf.VariableSynchronization.ON_WRITE, tf.VariableSynchronization.ON_READ)
                for how in (kinds.SUM, kinds.MEAN, kinds.ONLY_FIRST_REPLICA)
            ]
            norm = tf_keras.layers.BatchNormalization(momentum=0.5)
            norm.build([None, 3])

        def step(x):
            for variable in variables:
                variable.assign_add(x)
            return norm(x, training=True)

        run = gathered(strategy, step, x)
        copies = [strategy.experimental_local_results(variables[at]) for at in (0, 3)]
        read = [[*map(tf.identity, some)] for some in (variables, norm.weights[2:], *copies)]
        return [run, run, read]

    aggregated, moving, mirrored, own = last_results(build)
    assert_same(aggregated, 2 * np.stack([parts.sum(0), parts.mean(0), parts[0]] * 2), 1e-5)
    assert_same(moving, [0.75 * x.mean(0), 0.25 + 0.75 * parts.var(1).mean(0)], 1e-5)
    assert_same(mirrored, [2 * parts.sum(0)] * count, 1e-5)
    assert_same(own, 2 * parts, 1e-5)


@pytest.mark.parametrize(("sizes", "bucketed"), [((1,), False), ((3, 3), True), ((3, 1, 0), False)], ids=str)
def test_padding_of_dynamic_batches_is_not_seen(sizes, bucketed):
    parts = [floats(size, 2, seed=seed) for seed, size in enumerate(sizes)]

    def build():
        strategy = tpu_strategy(len(sizes))
        with strategy.scope():
            total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)

        def step(x):
            total.assign_add(tf.reduce_sum(tf.exp(x)))
            rows = tf.distribute.get_replica_context().all_reduce(SUM, tf.shape(x)[0])
            return x / tf.cast(rows, tf.float32)

        @tf.function
        def run(parts):
            x = strategy.experimental_distribute_values_from_function(
                lambda context: parts[context.replica_id_in_sync_group]
            )
            options = tf.distribute.RunOptions(experimental_bucketizing_dynamic_shape=bucketed)
            return strategy.gather(strategy.run(step, [x], options=options), 0), total.read_value()

        return [run([tf1.placeholder_with_default(part, [None, 2]) for part in parts])]

    scaled, total = last_results(build)
    assert_same(scaled, np.vstack(parts) / sum(sizes), 1e-5)
    assert_same(total, np.exp(np.vstack(parts)).sum(), 1e-5)


def split_in_the_loop(strategy, dataset, step):
    for batch in dataset:
        strategy.run(step, [shards(strategy, part, 8) for part in batch])


def split_by_the_strategy(strategy, dataset, step):
    for batch in strategy.experimental_distribute_dataset(dataset):
        strategy.run(step, batch)


@pytest.mark.parametrize("feed", [split_in_the_loop, split_by_the_strategy])
def test_a_dataset_with_a_short_last_batch(feed):
    x, y = floats(19, 3), floats(19, 1)

    def build(strategy):
        with strategy.scope():
            model = tf_keras.Sequential([tf_keras.Input(3), dense(1)])
            optimizer = tf_keras.optimizers.SGD(0.1, jit_compile=False)
            optimizer.build(model.trainable_weights)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.nn.compute_average_loss((model(x) - y) ** 2, global_batch_size=8)
            optimizer.minimize(loss, model.trainable_weights, tape=tape)

        @tf.function
        def epoch():
            feed(strategy, tf.data.Dataset.from_tensor_slices((x, y)).batch(8), step)
            return [*map(tf.identity, model.weights)]

        return [epoch()]

    same_as_one_device(build, lambda: tpu_strategy(4))


def test_replicas_of_two_cores_with_partitioned_variables():
    def build(strategy):
        with strategy.scope():
            weights = tf.Variable(floats(4, 2), aggregation=tf.VariableAggregation.SUM)

        def step(x):
            if tf.distribute.has_strategy():
                x = strategy.experimental_split_to_logical_devices(x, [1, 2])
            weights.assign_sub(0.1 * tf.transpose(x) @ tf.tanh(x @ weights))
            return x @ weights

        run = gathered(strategy, step, floats(8, 4))
        return [run, run]

    def strategy():
        cores = Cores(8)
        assignment = tf.tpu.experimental.DeviceAssignment.build(cores.topology, [2, 1, 1, 1], num_replicas=4)
        return tf.distribute.TPUStrategy(cores, assignment, experimental_spmd_xla_partitioning=True)

    same_as_one_device(build, strategy)


def test_the_first_version_runs_steps_on_an_iterator():
    x = floats(6, 8, 2)

    def build():
        strategy = tf1.distribute.experimental.TPUStrategy(Cores(2), steps_per_run=3)
        with strategy.scope():
            total = tf.Variable(tf.zeros([2]), aggregation=tf.VariableAggregation.SUM)
            dataset = tf.data.Dataset.from_tensor_slices(x.reshape(-1, 2)).batch(8, drop_remainder=True)
            iterator = strategy.make_dataset_iterator(dataset)

            def step(context, batch):
                run = strategy.extended.call_for_each_replica
                context.set_last_step_output("sum", run(tf.reduce_sum, [batch]), SUM)
                return tf.group(run(lambda: total.assign_add(tf.reduce_sum(batch, 0))))

            steps = strategy.extended.experimental_run_steps_on_iterator(
                step, iterator, 3, {"sum": tf.zeros([])}
            )
        with tf.control_dependencies([steps.run_op]):
            after = total.values[0].read_value()
        return [iterator.initializer, steps.run_op, [steps.last_step_outputs["sum"], after]]

    last, total = last_results(build)
    assert_same(last, x[-1].sum(), 1e-5)
    assert_same(total, x.sum((0, 1)), 1e-5)


def test_a_step_of_open_batch_size_converts_and_is_one_program_with_an_all_reduce():
    x, w = floats(8, 3), floats(3, 1)

    def build():
        strategy, x = tpu_strategy(4), tf1.placeholder(tf.float32, [None, 3], "x")
        with strategy.scope():
            weights = tf.Variable(w, name="w", aggregation=tf.VariableAggregation.SUM)

        def step(x):
            y = x @ weights
            weights.assign_sub(0.1 * tf.transpose(x) @ y)
            return y

        return tf1.global_variables_initializer(), gathered(strategy, step, x)

    graph, (initializer, output) = built(build)
    session = jaxops.Session(graph)
    session.run(initializer)
    assert stages(session, output, {"x:0": x}).count("device") == 1
    f = jaxops.convert(session, inputs=["x:0"], outputs=[output])
    (y,), state = jax.jit(f)(f.state, x)
    assert_same(y, x @ w, 1e-5)
    assert_same([*(state.params | state.buffers).values()], [w - 0.1 * x.T @ x @ w] * 4, 1e-5)
    assert "all_reduce" in jax.jit(f).lower(f.state, x).as_text()
