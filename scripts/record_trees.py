"""Record what TensorFlow's boosted-trees ops do, as the fixtures in tests/kernels/trees/recorded.

Run it on Python 3.10 with tensorflow-cpu==2.8.4, 'protobuf<3.20' and 'numpy<1.24'. With --seeds and --into
it records more random cases elsewhere, which the tests replay if JAXOPS_RECORDED_TREES names that folder.

A case is a graph and the steps of one Session: feeds, fetches, and the results or the class of the error.
"""

import argparse
import base64
import itertools
import json
import lzma
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from google.protobuf import text_format
from tensorflow.core.kernels.boosted_trees import boosted_trees_pb2
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import resources

RECORDED = Path(__file__).resolve().parents[1] / "tests/kernels/trees/recorded"
LEFT, RIGHT, EQUAL = b"INEQUALITY_DEFAULT_LEFT", b"INEQUALITY_DEFAULT_RIGHT", b"EQUALITY_DEFAULT_RIGHT"
PLAIN = {"l1": 0, "l2": 0, "tree_complexity": 0, "min_node_weight": 0}


def encoded(value):
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    flat = [text.hex() for text in array.flat] if array.dtype == object else array.ravel().tolist()
    return [array.dtype.name, array.shape, flat]


class Case:
    """`case.Predict(...)` runs BoostedTreesPredict with its inputs fed, and notes the step."""

    def __init__(self, graph=None):
        config = tf.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self.graph, self.steps, self.nodes = graph or tf.Graph(), [], {}
        self.session = tf.Session(graph=self.graph, config=config)

    def handle(self, kind, **attrs):
        with self.graph.as_default():
            return getattr(tf.raw_ops, f"BoostedTrees{kind}ResourceHandleOp")(**attrs)

    def run(self, fetches, feeds=None):
        feeds = {x: np.array(value, x.dtype.as_numpy_dtype) for x, value in (feeds or {}).items()}
        step = {"fetches": [x.name for x in fetches], "feeds": {x.name: encoded(v) for x, v in feeds.items()}}
        self.steps.append(step)
        try:
            results = self.session.run(fetches, feeds)
        except tf.errors.OpError as error:
            step["error"] = type(error).__name__
            return None
        step["results"] = [None if result is None else encoded(result) for result in results]
        return results

    def __getattr__(self, name):
        definition = op_def_registry.get(f"BoostedTrees{name}") or op_def_registry.get(name)
        return lambda *inputs, **named: self._call(definition, inputs, named)

    def _call(self, definition, inputs, named):
        ports = definition.input_arg
        given = dict(zip([port.name for port in ports], inputs))
        given.update({port.name: named.pop(port.name) for port in ports if port.name in named})
        handles = {name: value for name, value in given.items() if isinstance(value, tf.Tensor)}
        lengths = {port.name: len(given[port.name]) for port in ports if port.number_attr}
        key = repr([definition.name, named, lengths, [handle.name for handle in handles.values()]])
        if key not in self.nodes:
            with self.graph.as_default():
                fed = {
                    port.name: [tf.placeholder(port.type, name="x") for _ in range(lengths.get(port.name, 1))]
                    for port in ports
                    if port.name not in handles
                }
                arguments = {name: parts if name in lengths else parts[0] for name, parts in fed.items()}
                self.nodes[key] = fed, getattr(tf.raw_ops, definition.name)(**arguments, **handles, **named)
        fed, outputs = self.nodes[key]
        feeds = {}
        for name, parts in fed.items():
            feeds.update(zip(parts, given[name] if name in lengths else [given[name]]))
        results = self.run(tf.nest.flatten(outputs), feeds)
        return results and tf.nest.pack_sequence_as(outputs, results)

    def ensemble(self, text="", stamp=0, name="ensemble"):
        handle = self.handle("Ensemble", shared_name=name)
        self.CreateEnsemble(handle, stamp, serialized(text))
        return handle

    def line(self, name):
        self.session.close()
        graph = base64.b64encode(self.graph.as_graph_def().SerializeToString(deterministic=True)).decode()
        return json.dumps({"name": name, "graph": graph, "steps": self.steps}, separators=(",", ":")) + "\n"


def serialized(text):
    return text_format.Parse(text, boosted_trees_pb2.TreeEnsemble()).SerializeToString()


def coarse(values):
    """Few digits make ties likely, and the fixtures small."""
    return np.round(values, 1).astype(np.float32)


def derivatives(rng, count, size, hessian):
    gradients = coarse(rng.normal(size=(count, size)))
    if hessian == "diagonal":
        return gradients, coarse(rng.uniform(0, 1, (count, size)) * (rng.rand(size) < 0.8))
    if hessian == "softmax":
        p = rng.dirichlet(np.ones(size), count)
        return gradients, (p[:, None] * (np.eye(size) - p[:, :, None])).reshape(count, -1)
    roots = coarse(rng.normal(size=(count, size, size)))
    return gradients, (roots @ roots.swapaxes(1, 2)).reshape(count, -1)


def settings(rng, size=1):
    choices = {"l1": [0, 0.3 * (size == 1)], "l2": [0, 0.1, 1], "tree_complexity": [0, 0.5]}
    return {name: rng.choice(values) for name, values in {**choices, "min_node_weight": [0, 0, 2]}.items()}


def dense_splits(case, rng):
    kinds = {"diagonal": (2, 3, 9), "full": (1, 2, 3), "softmax": (3, 4)}
    for size, hessian in [(size, hessian) for hessian, sizes in kinds.items() for size in sizes]:
        nodes, width = rng.randint(3, size=14), rng.randint(1, 3)
        batch = nodes, *derivatives(rng, 14, size, hessian)
        features = rng.randint(-1, 5, (2, 14, width))
        stats = [case.AggregateStats(*batch, feature, max_splits=4, num_buckets=5) for feature in features]
        options = {**settings(rng, size), "logits_dimension": size}
        for split_type in ("inequality", "equality"):
            case.CalculateBestFeatureSplit([0, 4], stats[0], split_type=split_type, **options)
        types = [[b"equality", b"inequality"][i] for i in rng.randint(2, size=2)]
        case.CalculateBestFeatureSplitV2([rng.randint(2), 4], stats, types, [7, 3], **options)


def sparse_splits(case, rng):
    for size, density in [(1, 0.6), (1, 1), (1, 0), (2, 0.4)]:
        width = rng.randint(1, 4)
        indices = np.argwhere(rng.rand(9, width) < density)
        batch = rng.randint(3, size=9), *derivatives(rng, 9, size, "full")
        feature = indices, rng.randint(4, size=len(indices)), [9, width]
        stats = case.SparseAggregateStats(*batch, *feature, max_splits=3, num_buckets=4)
        case.SparseCalculateBestFeatureSplit([0, 3], *stats, logits_dimension=size, **settings(rng))


def training(case, rng, version, pruning, size):
    """Least squares on cached predictions, with every op that reads the ensemble on the way."""
    handle, count = case.ensemble(stamp=rng.randint(9)), 16
    features = list(rng.randint(4, size=(3, count) if version == 1 else (3, count, 2)))
    targets, logits = coarse(rng.normal(size=(count, size))), np.zeros((count, size), np.float32)
    options = {**settings(rng, size), "tree_complexity": rng.choice([0.5, 1.5]) * size * (pruning > 0)}
    trees, nodes, sized = np.zeros(count), np.full(count, -1), {"logits_dimension": size}
    # TensorFlow cannot prune a categorical split.
    types = [b"inequality", b"equality" if version == 2 and pruning < 2 else b"inequality", b"inequality"]
    for _ in range(2 if size == 1 and rng.rand() < 0.7 else 0):
        error = case.Predict(handle, features, **sized) - targets
        case.CenterBias(handle, error.mean(keepdims=True), [[1]], options["l1"] / 9, options["l2"])
    for _ in range(7):
        change, trees, nodes = case.TrainingPredict(handle, trees, nodes, features, **sized)
        logits, layer = logits + change, case.GetEnsembleStates(handle)[-1]
        batch, buckets = (
            (nodes, logits - targets, np.ones((count, size))),
            {"max_splits": 7, "num_buckets": 4},
        )
        if version == 1:
            stats = list(case.MakeStatsSummary(*batch, features, **buckets))
            best = case.CalculateBestGainsPerFeature(layer, stats, max_splits=7, **options)
            case.UpdateEnsemble(handle, [0, 1, 2], *best, 3, 0.5, pruning_mode=pruning)
        else:
            stats = [case.AggregateStats(*batch, feature, **buckets) for feature in features]
            groups = [
                case.CalculateBestFeatureSplitV2(
                    layer, stats[a:b], types[a:b], range(a, b), **options, **sized
                )
                for a, b in [(1, 3), (0, 1)]
            ]
            ids, gains, feature_ids, dimensions, *rest = zip(*groups)
            case.UpdateEnsembleV2(
                handle, feature_ids, dimensions, ids, gains, *rest, 3, 0.5, pruning, **sized
            )
        case.SerializeEnsemble(handle)
        case.Predict(handle, features, **sized)
    case.TrainingPredict(handle, np.zeros(count), np.full(count, -1), features, **sized)
    case.ExampleDebugOutputs(handle, features, **sized)


def arbitrary_updates(case, rng):
    """Tied and negative gains, which prune several levels, and predictions cached at every step."""
    for size in (1, 2):
        handle, features = case.ensemble(name=f"of {size}"), list(rng.randint(3, size=(3, 4)))
        sized, cached = {"logits_dimension": size}, []
        for _ in range(6):
            nodes = np.arange(*case.GetEnsembleStates(handle)[-1])
            groups = [rng.permutation(nodes)[: rng.randint(len(nodes) + 1)] for _ in range(3)]

            def drawn(choices, *shape, groups=groups):
                return [rng.choice(np.array(choices, object), (len(group), *shape)) for group in groups]

            first = drawn([0, 1, 2]), drawn([0]), groups, drawn([-2, -1, -1, -0.0, 1]), drawn([0, 1])
            rest = drawn([-0.0, 0.3, -1], size), drawn([0, 0.7], size), drawn([LEFT, RIGHT])
            case.UpdateEnsembleV2(handle, *first, *rest, 3, 0.1, 2, **sized)
            case.SerializeEnsemble(handle)
            cached.append(case.TrainingPredict(handle, [0] * 4, [-1] * 4, features, **sized)[1:])
        for trees, nodes in cached:
            case.TrainingPredict(handle, trees, nodes, features, **sized)


def quantiles(case, rng):
    for number, (epsilon, most) in enumerate([(0.3, 60), (0.1, 2**40), (0.01, 2**16), (0.2, 3)]):
        handle = case.handle("QuantileStream", shared_name=f"streams {number}")
        case.CreateQuantileStreamResource(handle, epsilon, 2, max_elements=most)
        for ending in ("boundaries", "quantiles", "summaries"):
            for count in (rng.randint(60), 9, rng.randint(30)):
                values = [coarse(rng.normal(size=count) * 9), rng.randint(5, size=count)]
                weights = [2] if count == 9 else rng.choice([0, -1, 0.25, 1, 1, 3, 40], count)
                case.QuantileStreamResourceAddSummaries(
                    handle, case.MakeQuantileSummaries(values, weights, epsilon)
                )
            if ending == "summaries":
                case.FlushQuantileSummaries(handle, num_features=2)
            else:
                buckets = rng.randint(3, 14)
                case.QuantileStreamResourceFlush(handle, buckets, generate_quantiles=ending == "quantiles")
            boundaries = case.QuantileStreamResourceGetBucketBoundaries(handle, num_features=2)
    case.Bucketize(values, boundaries)


BY_HAND = """
trees { nodes { leaf { scalar: 0.25 } } }
trees { nodes { categorical_split { feature_id: 1 dimension_id: 1 value: 2 left_id: 2 right_id: 1 } }
        nodes { bucketized_split { threshold: 1 default_direction: DEFAULT_RIGHT left_id: 3 right_id: 4 }
                metadata { gain: 2 original_leaf { scalar: 4 } } }
        nodes { leaf { vector { value: -3 } } }
        nodes { leaf { scalar: 5 } }
        nodes { leaf { sparse_vector { index: 0 value: 9 } } } }
trees { nodes { leaf { scalar: 7 } } }
tree_weights: [0.5, 0.1, 2] tree_metadata { is_finalized: true } tree_metadata { is_finalized: true }
tree_metadata { is_finalized: true } growing_metadata { num_layers_attempted: 6 last_layer_node_start: 3 }
"""
FEATURES = [[-1, 1, 2, 0], [[2, 0], [0, 0], [0, 1], [0, 2]]]


def ensemble_corners(case):
    missing, one = case.handle("Ensemble", shared_name="missing"), {"logits_dimension": 1}
    case.IsBoostedTreesEnsembleInitialized(missing)
    case.Predict(missing, FEATURES, **one)
    case.DeserializeEnsemble(missing, 1, b"")
    case.GetEnsembleStates(missing)
    handle = case.ensemble(stamp=2**40)
    case.IsBoostedTreesEnsembleInitialized(handle)
    case.CreateEnsemble(handle, 5, serialized(BY_HAND))
    case.CreateEnsemble(missing, [5], b"")
    for text in ("", BY_HAND):
        case.SerializeEnsemble(handle)
        case.DeserializeEnsemble(handle, 3, serialized(text))
        case.GetEnsembleStates(handle)
        for size in (1, 2):
            case.Predict(handle, FEATURES, logits_dimension=size)
            case.TrainingPredict(handle, [0, 1, 1, 2], [0, 1, 0, -1], FEATURES, logits_dimension=size)
        case.Predict(handle, [np.zeros(0), np.zeros((0, 2))], **one)
    case.ExampleDebugOutputs(handle, FEATURES, **one)
    case.TrainingPredict(handle, [[0]] * 4, [0] * 4, FEATURES, **one)
    case.CenterBias(handle, [[0.001]], [[1]], 0, 0)
    case.CenterBias(handle, [[0.1]], [[1]], 0.2, 0)
    case.SerializeEnsemble(handle)
    case.CenterBias(handle, [[1, 2]], [[1, 2]], 0, 0)
    case.CenterBias(handle, [[1]], [[1]], [0, 0], 0)
    case.DeserializeEnsemble(handle, 3, b"\xff")
    case.DestroyResourceOp(handle, ignore_lookup_error=False)
    case.IsBoostedTreesEnsembleInitialized(handle)
    case.CreateEnsemble(case.handle("Ensemble"), 8, b"")
    case.SerializeEnsemble(case.handle("Ensemble"))
    case.SerializeEnsemble(case.handle("Ensemble", container="other"))


def update_corners(case):
    handle = case.ensemble()
    case.UpdateEnsemble(handle, [], [], [], [], [], [], 2, 1, pruning_mode=0)
    case.SerializeEnsemble(handle)
    one = [[0]], [[0]], [[0]], [[-1]], [[3]], [[[1]]], [[[2]]]
    for pruning, kind in [(1, LEFT), (2, RIGHT), (0, EQUAL)]:
        case.UpdateEnsembleV2(handle, *one, [[kind]], 1, 0.5, pruning)
        case.SerializeEnsemble(handle)
    for _ in range(2):  # the second time, the node is no leaf
        case.UpdateEnsembleV2(handle, *one, [[RIGHT]], 3, 0.5, 0)
        case.SerializeEnsemble(handle)
    case.UpdateEnsembleV2(handle, *one, [[b"sideways"]], 3, 0.5, 0)
    case.UpdateEnsembleV2(handle, *one, [[LEFT]], [3], 0.5, 0)
    case.UpdateEnsembleV2(handle, *one, [LEFT], 3, 0.5, 0)
    case.UpdateEnsemble(handle, [0], [[0]], [[1]], [[1]], [[1]], [[1]], 2, 1, pruning_mode=0)


def split_corners(case):
    stats = coarse(np.random.RandomState(0).uniform(0, 1, (2, 1, 3, 6)))
    changes = [{}, {"l1": -1}, {"l2": -1}, {"l1": [0]}, {"l2": [0, 0]}, {"min_node_weight": 99}, {"l1": 1}]
    for (size, count), change in [*itertools.product([(1, 2), (2, 6)], changes), ((1, 3), {}), ((2, 2), {})]:
        options, summary = {**PLAIN, **change, "logits_dimension": size}, stats[..., :count]
        case.CalculateBestFeatureSplit([0, 2], summary, **options)
        case.CalculateBestFeatureSplitV2([0, 2], [summary], [b"inequality"], [4], **options)
    options, stats = {**PLAIN, "logits_dimension": 1}, stats[..., :2]
    for nodes in ([1, 1], [2, 0], [1], [[0, 1]], [0, 1, 2]):
        case.CalculateBestFeatureSplit(nodes, stats, **options)
        case.CalculateBestFeatureSplitV2(nodes, [stats], [b"equality"], [4], **options)
        case.CalculateBestGainsPerFeature(nodes, [stats[:, 0]], max_splits=2, **PLAIN)
    for types, ids in [([b"other"], [4]), ([b"equality"] * 2, [4]), ([b"equality"], [4, 5])]:
        case.CalculateBestFeatureSplitV2([0, 2], [stats], types, ids, **options)
    for summary in (stats[:, :, :1], stats * 0, stats * 1e-9, stats * np.nan, stats[0]):
        case.CalculateBestFeatureSplit([0, 1], summary, **options)
    for summary in (stats[:, 0, :0], stats[:, 0] * np.nan, -stats[:, 0], stats[:, 0, :, :1]):
        case.CalculateBestGainsPerFeature([0, 2], [summary], max_splits=2, **PLAIN)
    for entry in ([0, 0, 1, 1], [1, 0, 2, 0], [2, 0, 0, 0], [0, 0, 1, 2], [0, 0, 1, -1]):
        case.SparseCalculateBestFeatureSplit([0, 2], [[0, 0, 1, 0], entry], [3, 2], [2, 1, 3, 2], **options)
    case.SparseCalculateBestFeatureSplit([0, 2], np.zeros((0, 4)), [], [2, 1, 3, 2], **options)


def statistics_corners(case):
    sizes, column = {"max_splits": 2, "num_buckets": 2}, [[1], [2]]
    for batch in [
        ([0, -1], column, column),
        ([0], column, column),
        ([0, 1], [1, 2], column),
        (0, column, column),
    ]:
        case.AggregateStats(*batch, [[0], [1]], **sizes)
    for batch in [([0, 1], column, [[1]]), ([0], column, column)]:
        case.MakeStatsSummary(*batch, [[0, 1]], **sizes)
    batch, nothing = ([0, 1], column, column), ([], np.zeros((0, 1)), np.zeros((0, 1)))
    case.MakeStatsSummary(*batch, [[0]], **sizes)
    case.AggregateStats(*batch, [[2], [-1]], **sizes)
    case.AggregateStats(*nothing, np.zeros((0, 2)), **sizes)
    case.MakeStatsSummary([0] * 3, [[1e8], [1], [-1e8]], [[1]] * 3, [[0] * 3], **sizes)
    for indices in ([[1, 0], [0, 1]], [[0, 1], [0, 0]], [[0, 1], [0, 1]], [[0, 0], [2, 0]], [[0, 0], [1, 3]]):
        case.SparseAggregateStats(*batch, indices, [0, 1], [2, 2], **sizes)
    for nodes, values in [([0, 2], [2]), ([0, 3], [1]), ([0, 1], [3]), ([0, 1], [-1]), ([0, 1], [1, 1])]:
        case.SparseAggregateStats(nodes, column, column, [[1, 1]], values, [2, 2], **sizes)


def quantile_corners(case):
    ensemble, handle = case.ensemble(name="both"), case.handle("QuantileStream", shared_name="both")
    case.IsBoostedTreesQuantileStreamResourceInitialized(handle)
    case.QuantileStreamResourceGetBucketBoundaries(handle, num_features=2)
    case.QuantileStreamResourceFlush(handle, 3)
    for epsilon, count in [(0, 2), (0.1, -1), ([0.1], 2), (0.1, 2), (0.5, 3)]:
        case.CreateQuantileStreamResource(handle, epsilon, count)
    for resource in (handle, ensemble):
        case.IsBoostedTreesQuantileStreamResourceInitialized(resource)
        case.QuantileStreamResourceGetBucketBoundaries(resource, num_features=2)
    case.QuantileStreamResourceGetBucketBoundaries(handle, num_features=1)
    summaries = case.MakeQuantileSummaries([np.arange(8).reshape(4, 2), [np.inf, 0, -np.inf, 1] * 2], 1, 0.1)
    for given in (summaries[:1], [np.zeros((1, 3))] * 2):
        case.QuantileStreamResourceAddSummaries(handle, given)
    for buckets in (2, 3, -3, 100, [3]):
        case.QuantileStreamResourceAddSummaries(handle, summaries)
        case.QuantileStreamResourceFlush(handle, buckets)
        case.QuantileStreamResourceGetBucketBoundaries(handle, num_features=2)
    case.FlushQuantileSummaries(handle, num_features=1)
    case.QuantileStreamResourceFlush(handle, 3)
    for boundaries in ([[1, 2]], [[], [3]], [[[1]]]):
        case.QuantileStreamResourceDeserialize(handle, boundaries)
        case.QuantileStreamResourceGetBucketBoundaries(handle, num_features=2)
    for values, weights in [([], [1]), ([1, 2], [0, 0]), ([1, 2], [1, 1, 1])]:
        case.MakeQuantileSummaries([values], weights, 0.1)
    values = [np.nan, -np.inf, -0.0, 0, 0.5, 1, 2, np.inf]
    case.Bucketize([values] * 4, [[], [1], [0, 1, 1, 2], [-np.inf, -0.0, np.inf]])
    case.Bucketize([[[1], [3]], []], [[0, 2, 4], [1]])
    case.Bucketize([values], [[[0, 1]]])


def control_flow_cases():
    """A prediction in a branch in a loop, in TensorFlow 1's form and in 2's."""
    for version, choose in [(1, tf.disable_control_flow_v2), (2, tf.enable_control_flow_v2)]:
        choose()
        handle = (case := Case()).ensemble(BY_HAND)
        with case.graph.as_default():
            x = tf.placeholder(tf.int32, [4], "features")

            def step(i, total, x=x, handle=handle):
                inputs = {"tree_ensemble_handle": handle, "bucketized_features": [x - i, FEATURES[1]]}

                def added():
                    return total + tf.raw_ops.BoostedTreesPredict(**inputs, logits_dimension=1)

                return i + 1, tf.cond(i < x[2], added, lambda: total)

            _, total = tf.while_loop(lambda i, _: i < 3, step, (0, tf.zeros([4, 1])))
        case.run([total], {x: FEATURES[0]})
        yield case.line(f"version-{version}")


def examples(rng, count):
    x, age = coarse(rng.normal(size=(count, 2))), coarse(rng.uniform(0, 90, (count, 1)))
    score = x[:, 0] - x[:, 1] ** 2 + age[:, 0] / 40 + rng.normal(size=count) / 3
    return {"x": x, "age": age, "colour": rng.randint(3, size=(count, 1))}, score.astype(np.float32)


def columns(categorical):
    column = tf.feature_column
    colour = column.indicator_column(column.categorical_column_with_identity("colour", 3))
    age = column.bucketized_column(column.numeric_column("age"), [20, 40, 60])
    return [column.numeric_column("x", (2,)), age, *[colour] * categorical]


def estimator_training(rng, kind, labelled, in_memory, **options):
    """An Estimator's own training graph. Its last step fetches the ensemble, and the one before the loss."""
    features, score = examples(rng, 40)
    labels = labelled(score)
    options.update(n_trees=9, max_depth=2, train_in_memory=in_memory, quantile_sketch_epsilon=0.1)
    estimator = kind(columns(categorical=True), n_batches_per_layer=1 if in_memory else 2, **options)
    with tf.Graph().as_default() as graph:
        tf.train.create_global_step()
        constants = {name: tf.constant(value) for name, value in features.items()}
        spec = estimator.model_fn(constants, tf.constant(labels), "train", estimator.config)
        starts = [
            tf.global_variables_initializer(),
            resources.initialize_resources(resources.shared_resources()),
        ]
        ensemble = next(op for op in graph.get_operations() if op.type == "BoostedTreesSerializeEnsemble")
    case = Case(graph)
    case.run(starts)
    case.run([spec.training_chief_hooks[0]._init_op])
    for _ in range(9 if in_memory else 16):
        case.run([spec.train_op])
    case.run([spec.loss])
    case.run(ensemble.outputs)
    return case


def export(folder, estimator, labels, features, receiver, inputs):
    """A trained Estimator's SavedModel, and each signature's outputs for these inputs."""
    estimator.train(lambda: tf.data.Dataset.from_tensors((features, labels)).repeat(), max_steps=40)
    with tempfile.TemporaryDirectory() as scratch:
        shutil.move(estimator.export_saved_model(scratch, receiver).decode(), folder)
    shutil.rmtree(estimator.model_dir)
    model = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    (meta_graph,) = model.meta_graphs
    meta_graph.meta_info_def.ClearField("stripped_op_list")  # no loader needs it
    (folder / "saved_model.pb").write_bytes(model.SerializeToString(deterministic=True))
    expected = {}
    with tf.Session(graph=tf.Graph()) as session:
        for name, signature in tf.saved_model.load(session, ["serve"], str(folder)).signature_def.items():
            given = {key: inputs.get(key, inputs.get("examples")) for key in signature.inputs}
            fetches = {key: output.name for key, output in signature.outputs.items()}
            outputs = session.run(fetches, {signature.inputs[key].name: x for key, x in given.items()})
            expected[name] = [{key: encoded(x) for key, x in part.items()} for part in (given, outputs)]
    folder.with_suffix(".json").write_text(json.dumps(expected, sort_keys=True) + "\n")


def export_estimators(folder):
    rng, options = np.random.RandomState(0), {"n_batches_per_layer": 1, "n_trees": 8, "max_depth": 3}
    (features, score), (fresh, _) = examples(rng, 200), examples(rng, 12)
    messages = [tf.train.Example() for _ in range(12)]
    for name, values in fresh.items():
        for message, row in zip(messages, values):
            feature = message.features.feature[name]
            (feature.int64_list if name == "colour" else feature.float_list).value.extend(row)
    parsed = {
        "examples": np.array([message.SerializeToString(deterministic=True) for message in messages], object)
    }
    spec = tf.feature_column.make_parse_example_spec(columns(categorical=True))
    classifier = tf.estimator.BoostedTreesClassifier(
        columns(categorical=True), n_classes=3, l2_regularization=0.01, **options
    )
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    export(folder / "classifier", classifier, np.digitize(score, [-0.5, 1]), features, receiver, parsed)

    def raw_receiver():
        inputs = {
            name: tf.placeholder(tf.float32, [None, fresh[name].shape[1]], name) for name in ("x", "age")
        }
        return tf.estimator.export.ServingInputReceiver(inputs, inputs)

    regressor = tf.estimator.BoostedTreesRegressor(columns(categorical=False), center_bias=True, **options)
    export(folder / "regressor", regressor, score, features, raw_receiver, fresh)


CORNERS = [ensemble_corners, update_corners, split_corners, statistics_corners, quantile_corners]
TRAININGS = [(1, 0, 1), (1, 2, 1), (2, 1, 1), (2, 0, 2), (2, 2, 3)]
RANDOM = [
    *((record, ()) for record in (dense_splits, sparse_splits, arbitrary_updates, quantiles)),
    *((training, arguments) for arguments in TRAININGS),
]


def op_cases(seeds):
    for record in CORNERS:
        record(case := Case())
        yield case.line(record.__name__)
    for seed, (number, (record, arguments)) in itertools.product(range(seeds), enumerate(RANDOM)):
        record(case := Case(), np.random.RandomState([seed, number]), *arguments)
        yield case.line("-".join(map(str, [record.__name__, *arguments, seed])))


def training_cases():
    rng, pruned = np.random.RandomState(0), {"pruning_mode": "post", "tree_complexity": 0.02}
    regressor, classifier = tf.estimator.BoostedTreesRegressor, tf.estimator.BoostedTreesClassifier
    yield estimator_training(rng, regressor, lambda y: y, False, center_bias=True).line("regressor")
    yield estimator_training(rng, classifier, lambda y: np.int32(y > 0), True, **pruned).line("classifier")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--into", type=Path, default=RECORDED)
    arguments = parser.parse_args()
    if tf.__version__ != "2.8.4":
        parser.error(f"this needs TensorFlow 2.8.4, not {tf.__version__}")
    arguments.into.mkdir(parents=True, exist_ok=True)
    cases = {"ops": op_cases(arguments.seeds), "training": training_cases(), "control": control_flow_cases()}
    for name, lines in cases.items():
        (arguments.into / f"{name}.jsonl.xz").write_bytes(lzma.compress("".join(lines).encode()))
    for name in ("classifier", "regressor"):
        shutil.rmtree(arguments.into / name, ignore_errors=True)
    export_estimators(arguments.into)
