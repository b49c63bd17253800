import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.data.experimental.ops import compression_ops, distribute, random_access, testing
from tensorflow.python.data.ops import dataset_ops, from_generator_op

from oracle import agree, defun, tf1
from pipelines import as_op, flat, raw, same, unoptimised, wrapped

D, X, ops = tf.data.Dataset, tf.data.experimental, tf.raw_ops


def i64(value):
    return tf.constant(value, tf.int64)


def uneven(count=7):
    return D.range(count).map(lambda n: tf.range(n % 4))


def spoiled(count=9):
    """Every fourth element fails."""
    return D.range(count).map(lambda n: n + 0 * (1 // ((n + 2) % 4)))


def nested(n):
    return D.range(10 * n, 11 * n)


def words():
    return D.from_tensor_slices(["a", "", "b\0", "a", "é"])


def shuffled(**options):
    return D.range(7).shuffle(4, seed=3, **options)


def examples():
    def example(n):
        numbers = tf.train.Feature(int64_list={"value": range(n % 3)})
        features = {"n": tf.train.Feature(float_list={"value": [n]}), "s": numbers, "r": numbers}
        return tf.train.Example(features={"feature": features}).SerializeToString()

    return D.from_tensor_slices([example(n) for n in range(9)])


FEATURES = {"n": tf.io.FixedLenFeature([], tf.float32), "s": tf.io.VarLenFeature(tf.int64)}
RAGGED = {**FEATURES, "r": tf.io.RaggedFeature(tf.int64)}


def parsed(features=FEATURES):
    return X.parse_example_dataset(features)(examples().batch(4))


def grouped():
    return D.range(11).group_by_window(lambda n: n % 3, lambda key, window: window.batch(5), window_size=2)


def reduced():
    reducer = X.Reducer(lambda key: key, lambda total, n: total + n, lambda total: (total, -total))
    return X.group_by_reducer(lambda n: -n % 3, reducer)(D.range(8))


def scanned():
    return D.range(5).scan(i64(1), lambda state, n: (state * 2 + n, (state, n)))


def chosen(stop):
    return D.choose_from_datasets([D.range(2), D.range(5, 9)], D.range(2).repeat(), stop)


def interleaved():
    return D.range(5).interleave(nested, 3, 2, num_parallel_calls=2)


def legacy_interleaved():
    return X.parallel_interleave(nested, 3, 2)(D.range(5))


def map_and_batch(source):
    return X.map_and_batch(lambda n: (n, n * n), 3)(source)


def parallel_map():
    return spoiled().map(lambda n: -n, num_parallel_calls=3)


def sliding(op, **more):
    sizes = {"window_size": 3, "window_shift": 2, "window_stride": 2}
    return raw(op, D.range(10), uneven(), **sizes, **more)


def pooled(prefix):
    pool = getattr(ops, f"{prefix}ThreadPoolHandle")(num_threads=1, display_name="pool", shared_name="pool")
    return raw(f"{prefix}ThreadPoolDataset", D.range(3), thread_pool=pool)


def fastest(op):
    inputs = [D.range(3)._variant_tensor] * 2
    return wrapped(
        getattr(ops, op)(input_datasets=inputs, num_experiments=1, **D.range(3)._flat_structure), D.range(3)
    )


def fastest_branch():
    source = D.range(5)
    branch = dataset_ops.structured_function.StructuredFunctionWrapper(
        lambda given: given.map(lambda n: n * 2),
        "branch",
        input_structure=tf.data.DatasetSpec.from_value(source),
    ).function
    ratio = {"ratio_numerator": 1, "ratio_denominator": 1, "num_elements_per_branch": 1}
    options = {"other_arguments": [], "other_arguments_lengths": [0, 0], "branches": [branch] * 2}
    return raw("ChooseFastestBranchDataset", source, **ratio, **options)


def counted():
    """A generator whose state is a variable."""
    count = tf1.Variable(0, dtype=tf.int64)

    def advance(_):
        return tf.convert_to_tensor(count.assign_add(1))

    return from_generator_op._GeneratorDataset(
        i64(0),
        lambda zero: tf.identity(count.assign(zero)),
        advance,
        tf.identity,
        tf.TensorSpec([], tf.int64),
    )


def through_graph(op, dataset):
    return wrapped(
        ops.DatasetFromGraph(graph_def=getattr(ops, op)(input_dataset=dataset._variant_tensor)), dataset
    )


def table_of(dataset):
    table = X.table_from_dataset(dataset, default_value=-1, key_dtype=tf.string)
    return words().map(table.lookup)


def seeded(op, generator, **arguments):
    return as_op(op, shuffled(), seed_generator=getattr(ops, generator)(seed=1, seed2=2, **arguments).handle)


def repeated(op, **more):
    sizes = {"buffer_size": 4, "seed": 1, "seed2": 2, "count": 2}
    return raw(op, D.range(5), **sizes, **more)


PIPELINES = {
    "range": lambda: D.range(9, -3, -4, output_type=tf.float32),
    "slices": lambda: D.from_tensor_slices(([[1, 2], [3, 4]], ["a", "b"], [["c"], ["d"]])),
    "tensors": lambda: D.from_tensors((1.5, "x")).repeat(2),
    "list": lambda: X.from_list([(1, "a"), (2, "b")]),
    "window op": lambda: D.range(2).flat_map(
        lambda n: wrapped(ops.WindowOp(inputs=[n], **D.range(1)._flat_structure), D.range(1))
    ),
    "sparse slices": lambda: tf1.data.Dataset.from_sparse_tensor_slices(
        tf.SparseTensor([[0, 1], [2, 0], [2, 1]], [1.0, 2, 3], [4, 2])
    ),
    "generator": counted,
    "take and skip": lambda: D.range(9).skip(2).take(4).concatenate(D.range(3).skip(-1)),
    "take past errors": lambda: spoiled().take(5),
    "skip past errors": lambda: spoiled().skip(4),
    "shard": lambda: D.range(10).shard(3, 2),
    "zip": lambda: D.zip((spoiled(), words().repeat())),
    "enumerate": lambda: words().enumerate(3),
    "empty for ever": lambda: D.range(0).repeat(),
    "unique": lambda: words().unique(),
    "ignore errors": lambda: spoiled().ignore_errors(),
    "cardinality": lambda: X.assert_cardinality(3)(D.range(4)),
    "choose": lambda: chosen(False),
    "choose and stop": lambda: chosen(True),
    "sample": lambda: D.sample_from_datasets([D.range(3), D.range(5, 9)], [0.3, 0.7], seed=2),
    "shuffle": shuffled,
    "shuffle once": lambda: shuffled(reshuffle_each_iteration=False).repeat(2),
    "shuffle all": lambda: D.range(9).shuffle(tf.data.UNKNOWN_CARDINALITY, seed=1),
    "shuffle and repeat": lambda: D.range(3).shuffle(5, seed=3).repeat(2).repeat(2),
    "shuffle, map and repeat": lambda: D.range(3).shuffle(5, seed=3).batch(2).repeat(2).repeat(2),
    "shuffle errors": lambda: spoiled().shuffle(3, seed=1),
    "shuffle v1": lambda: as_op("ShuffleDataset", shuffled()).repeat(2),
    "shuffle v2": lambda: seeded("ShuffleDatasetV2", "AnonymousSeedGenerator", reshuffle=False),
    "shuffle v3": lambda: seeded("ShuffleDatasetV3", "AnonymousSeedGenerator", reshuffle=True),
    "fused shuffle": lambda: repeated("ShuffleAndRepeatDataset"),
    "fused shuffle v2": lambda: repeated(
        "ShuffleAndRepeatDatasetV2", seed_generator=ops.DummySeedGenerator()
    ),
    "random": lambda: D.random(4).take(3).repeat(2),
    "random anew": lambda: D.random(4, rerandomize_each_iteration=True).take(3).repeat(2),
    "sampling": lambda: raw("SamplingDataset", D.range(20), rate=0.4, seed=1, seed2=2),
    "random op": lambda: D.range(3).map(lambda n: tf.random.uniform([2], seed=5)).repeat(2),
    "batch": lambda: D.zip((words(), D.range(9))).batch(2),
    "batch and drop": lambda: words().batch(2, True).batch(2),
    "batch errors": lambda: spoiled().batch(2),
    "batch errors unfused": lambda: unoptimised(spoiled().batch(2)),
    "shuffle and repeat unfused": lambda: unoptimised(D.range(3).shuffle(5, seed=3).repeat(2).repeat(2)),
    "batch uneven": lambda: uneven().batch(2),
    "parallel batch": lambda: D.range(7).batch(3, num_parallel_calls=2),
    "padded": lambda: uneven().padded_batch(3, padding_values=i64(-1)),
    "padded strings": lambda: uneven().map(lambda x: (tf.as_string(x), "s")).padded_batch(3),
    "padded too little": lambda: uneven().padded_batch(3, [2]),
    "sparse batch": lambda: uneven().sparse_batch(3, [5]),
    "ragged batch": lambda: uneven().ragged_batch(3).unbatch().ragged_batch(2),
    "unbatch": lambda: uneven().unbatch(),
    "rebatch": lambda: D.range(11).batch(4).rebatch([3, 0, 1]),
    "rebatch and drop": lambda: D.range(11).batch(4).rebatch(3, True),
    "legacy rebatch": lambda: distribute._LegacyRebatchDataset(D.range(9).batch(4), 3),
    "window": lambda: D.range(9).window(3, 2, 2).flat_map(lambda window: window.batch(9)),
    "window and drop": lambda: D.range(12).window(2, 5, 1, True).flat_map(lambda window: window),
    "window errors": lambda: spoiled().window(2, 1).flat_map(lambda window: window.batch(9)),
    "sliding": lambda: sliding("SlidingWindowDataset", drop_remainder=False),
    "old sliding": lambda: sliding("ExperimentalSlidingWindowDataset"),
    "group by window": grouped,
    "buckets": lambda: uneven(9).bucket_by_sequence_length(tf.size, [2], [2, 3]),
    "group by reducer": reduced,
    "map errors": spoiled,
    "parallel map": parallel_map,
    "map and batch": lambda: map_and_batch(D.range(7)),
    "map and batch errors": lambda: X.map_and_batch(lambda n: 1 // (n - 4), 3)(D.range(10)),
    "filter": lambda: spoiled().filter(lambda n: n % 3 > 0),
    "parallel filter": lambda: unoptimised(
        as_op("ParallelFilterDataset", spoiled().filter(lambda n: n > 2), num_parallel_calls=i64(2))
    ),
    "take while": lambda: D.range(9).take_while(lambda n: n < 3),
    "scan": scanned,
    "parse many": lambda: examples().repeat(15).batch(128).map(lambda x: tf.io.parse_example(x, FEATURES)),
    "parse ragged": lambda: parsed(RAGGED),
    "interleave": lambda: D.range(5).interleave(nested, 3, 2),
    "interleave errors": lambda: D.range(3).interleave(lambda n: spoiled(4), 2, 2),
    "parallel interleave": interleaved,
    "legacy interleave": legacy_interleaved,
    "prefetch": lambda: spoiled().prefetch(2).prefetch(-1).prefetch(0),
    "cache": lambda: D.range(3).map(lambda n: tf.random.uniform([], seed=1)).cache().repeat(2),
    "cache v2": lambda: as_op(
        "CacheDatasetV2", shuffled().cache(), cache=ops.AnonymousMemoryCache().handle
    ).repeat(),
    "dummy cache": lambda: as_op("CacheDatasetV2", shuffled().cache(), cache=ops.DummyMemoryCache()).repeat(),
    "compress": lambda: (
        words()
        .map(compression_ops.compress)
        .map(lambda x: compression_ops.uncompress(x, words().element_spec))
    ),
    "graph": lambda: through_graph("DatasetToGraph", interleaved().map(lambda n: n + 1)),
    "graph v2": lambda: through_graph("DatasetToGraphV2", D.zip((words(), shuffled())).padded_batch(2)),
    "table": lambda: table_of(D.from_tensor_slices((["a", "é"], i64([5, 6])))),
    "wrap": lambda: wrapped(
        ops.UnwrapDatasetVariant(input_handle=ops.WrapDatasetVariant(input_handle=words()._variant_tensor)),
        words(),
    ),
    "pool": lambda: pooled(""),
    "old pool": lambda: pooled("Experimental"),
    "fastest": lambda: fastest("ChooseFastestDataset"),
    "old fastest": lambda: fastest("ExperimentalChooseFastestDataset"),
    "fastest branch": fastest_branch,
    "assert next": lambda: unoptimised(raw("AssertNextDataset", words(), transformations=["Batch"]).batch(2)),
    "assert previous": lambda: testing.assert_prev([("TakeDataset", {})])(words().take(2)),
    "shard by element": lambda: distribute._AutoShardDataset(D.range(9).batch(2).prefetch(1), 2, 1),
}

VERSIONS = {
    "BatchDataset": lambda: D.range(5).batch(2),
    "PaddedBatchDataset": lambda: uneven().padded_batch(3),
    "ParallelInterleaveDatasetV2": interleaved,
    "ParallelInterleaveDatasetV3": interleaved,
    "ParseExampleDataset": parsed,
    "RandomDataset": lambda: D.random(1),
    "ExperimentalAssertNextDataset": lambda: raw(
        "AssertNextDataset", words(), transformations=tf.zeros([0], tf.string)
    ),
    "ExperimentalAutoShardDataset": lambda: distribute._AutoShardDataset(D.range(9), 2, 1),
    "ExperimentalDenseToSparseBatchDataset": lambda: uneven().sparse_batch(3, [4]),
    "ExperimentalDirectedInterleaveDataset": lambda: chosen(False),
    "ExperimentalGroupByReducerDataset": reduced,
    "ExperimentalGroupByWindowDataset": grouped,
    "GroupByReducerDataset": reduced,
    "ExperimentalIgnoreErrorsDataset": lambda: spoiled().ignore_errors(log_warning=True),
    "ExperimentalMapAndBatchDataset": lambda: map_and_batch(D.range(7)),
    "ExperimentalParseExampleDataset": parsed,
    "ExperimentalRandomDataset": lambda: D.random(1),
    "ExperimentalRebatchDataset": lambda: distribute._LegacyRebatchDataset(D.range(9).batch(4), 2),
    "ExperimentalScanDataset": scanned,
    "ExperimentalTakeWhileDataset": lambda: D.range(9).take_while(lambda n: n < 3),
    "ExperimentalUnbatchDataset": lambda: uneven().unbatch(),
    "ExperimentalUniqueDataset": lambda: words().unique(),
}

HINTS = {
    "ModelDataset": {},
    "FinalizeDataset": {},
    "OptimizeDataset": {"optimizations": ["noop_elimination"]},
    "OptimizeDatasetV2": {
        f"optimizations_{kind}": ["map_fusion"] for kind in ("enabled", "disabled", "default")
    },
    **{
        prefix + op: arguments
        for prefix in ("", "Experimental")
        for op, arguments in {
            "MaxIntraOpParallelismDataset": {"max_intra_op_parallelism": 1},
            "PrivateThreadPoolDataset": {"num_threads": 1},
            "NonSerializableDataset": {},
            "SleepDataset": {"sleep_microseconds": 10},
        }.items()
    },
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name):
    same(PIPELINES[name], rounds=2)


@pytest.mark.parametrize("op", VERSIONS)
def test_version(op):
    same(lambda: unoptimised(as_op(op, VERSIONS[op]())))  # TensorFlow cannot rewrite some of them


@pytest.mark.parametrize("op", HINTS)
def test_hint(op):
    same(lambda: raw(op, D.range(3), **HINTS[op]), steps=4)


@pytest.mark.parametrize("op", ["ParallelInterleaveDataset", "ExperimentalParallelInterleaveDataset"])
def test_oldest_parallel_interleave(op):
    same(lambda: as_op(op, legacy_interleaved(), sloppy=tf.constant(False)))


def test_oldest_parallel_map():
    same(lambda: as_op("ParallelMapDataset", parallel_map(), num_parallel_calls=tf.constant(2)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: words().shuffle(2, seed=4).skip(1).repeat(2).take(7),
        lambda: D.zip((D.range(7).shard(2, 1), words())).batch(2).cache().prefetch(1),
        lambda: D.range(2).concatenate(X.from_list([np.int64(7)])).map(lambda n: n * 2),
        lambda: D.range(9).batch(4, True).unbatch(),
        lambda: tf1.data.Dataset.range(9).batch(4, True).unbatch(),
        lambda: D.range(3).filter(lambda n: n > 0),
    ],
)
def test_random_access(build):
    agree(lambda: [random_access.at(build(), index) for index in range(-1, 9)])


def test_consumers():
    def build():
        batched = D.zip((words().batch(3), D.range(9).batch(3))).prefetch(1)
        options = ops.GetOptions(input_dataset=unoptimised(words()).take(1)._variant_tensor)
        return [
            D.range(5).reduce((i64(0), "x"), lambda state, n: (state[0] + n, state[1] + "y")),
            *(D.range(size).get_single_element() for size in range(3)),
            *(
                ops.ComputeBatchSize(input_dataset=d._variant_tensor)
                for d in (batched, batched.unbatch(), words())
            ),
            ops.ExperimentalDatasetCardinality(input_dataset=D.range(3).repeat()._variant_tensor),
            options,
        ]

    agree(build)


@pytest.mark.parametrize(
    "build",
    [
        lambda: unoptimised(raw("AssertNextDataset", words(), transformations=["Map"]).batch(2)),
        lambda: testing.assert_prev([("SkipDataset", {})])(words().take(2)),
        lambda: words().batch(0),
        lambda: words().shard(3, 3),
        lambda: words().shuffle(0),
        lambda: words().window(0),
        lambda: D.range(3).interleave(nested, 0),
        lambda: D.range(1, 2, 0),
    ],
)
def test_bad_arguments(build):
    (error,) = agree(lambda: [tf1.data.make_initializable_iterator(build()).initializer])
    assert isinstance(error, Exception)


def test_map_defun():
    def build():
        f = defun(tf.float32, tf.float32)(lambda row, scale: tf.reduce_sum(row) * scale)
        options = {"captured_inputs": [2.0], "output_types": [tf.float32], "output_shapes": [[]], "f": f}
        return [flat(ops.MapDefun(arguments=[tf.ones([rows, 3]) * 0.5], **options)) for rows in (1, 4)]

    agree(build)
