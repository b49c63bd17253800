"""What runs on the host, and that its shortcuts change no result."""

import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors
from jaxops.executor import host_stage
from jaxops.passes import lower

from oracle import assert_same, floats, imported, tf1, tf_session

RNG = np.random.default_rng(0)


def graph_of(build):
    with tf.Graph().as_default() as graph:
        return graph, [tensor.name for tensor in tf.nest.flatten(build())]


def served(build, requests):
    """Checks the answers against TensorFlow's, and gives the explanation."""
    graph, fetches = graph_of(build)
    with tf_session(graph) as theirs, jaxops.Session(imported(graph)) as ours:
        for feeds in requests:
            for got, want in zip(ours.run(fetches, feeds), theirs.run(fetches, feeds), strict=True):
                assert_same(got, want)
        return ours.explain(fetches, feeds)


def records(count, columns, least=0):
    def example():
        ids = {f"c{n}": RNG.integers(7, size=RNG.integers(least, 2)) for n in range(columns)}
        features = {key: {"int64_list": {"value": value}} for key, value in ids.items()}
        return tf.train.Example(features={"feature": features}).SerializeToString()

    return {"records:0": np.array([example() for _ in range(count)], object)}


def feature_columns(columns):
    features = {f"c{n}": tf.io.VarLenFeature(tf.int64) for n in range(columns)}
    found, total = tf.io.parse_example(tf1.placeholder(tf.string, [None], "records"), features), 0
    for n, ids in enumerate(found.values()):
        dense = tf.sparse.to_dense(tf.SparseTensor(ids.indices, ids.values, [ids.dense_shape[0], 1]), -1)
        places = tf.where(tf.not_equal(dense, -1))
        sparse = tf.SparseTensor(places, tf.gather_nd(dense, places), tf.shape(dense, tf.int64))
        total += tf.nn.safe_embedding_lookup_sparse(tf.constant(floats(7, 2, seed=n)), sparse)
    return tf.nn.softmax(total)


def test_feature_columns_are_one_program_after_parsing():
    explained = served(lambda: feature_columns(4), [records(5, 4, least=1) for _ in range(6)])
    host, device = (line for line in explained.splitlines() if not line.startswith(" "))
    assert host.startswith("host") and "compilations: 1" in device
    assert "Unique" not in explained and "SparseFillEmptyRows" not in explained.partition("device")[0]


@pytest.mark.parametrize("shapes", [[(3, 2)] * 3, [(600, 1)] * 3, [(4, 2), (7, 3), (6, 2), (5, 3)]])
def test_a_lookup_guesses_that_no_id_is_missing_until_one_is(shapes):
    def build():
        dense = tf1.placeholder(tf.int64, [None, None], "ids")
        places = tf.where(tf.not_equal(dense, -1))
        sparse = tf.SparseTensor(places, tf.gather_nd(dense, places), tf.shape(dense, tf.int64))
        return tf.nn.safe_embedding_lookup_sparse(tf.constant(floats(7, 2)), sparse), places

    full = [{"ids:0": RNG.integers(7, size=shape)} for shape in shapes[:3]]
    with_gaps = [{"ids:0": RNG.integers(-2, 3, size=shape)} for shape in shapes]
    for extra, requests in enumerate([full, [*full, *with_gaps, *full]]):
        assert f"compilations: {len(set(shapes[:2])) + extra + extra * (len(set(shapes)) > 1)} " in served(
            build, requests
        )
    served(build, [*full, {"ids:0": np.zeros((0, 2), int)}, {"ids:0": np.zeros((3, 0), int)}])


@pytest.mark.parametrize("listed", [True, False])
def test_shape_arithmetic_follows_each_request(listed, monkeypatch):
    def build():
        words = tf1.placeholder(tf.string, [None, None], "words")
        shape = tf.shape(words)
        flipped = tf.reshape(words, tf.stack([shape[1], shape[0]]))
        return flipped, tf.tile(tf.strings.as_string(tf.range(shape[0])), shape[1:]), shape * 2

    if not listed:
        monkeypatch.setattr(host_stage, "can_be_listed", lambda nodes: False)
    shapes = [(2, 3), (3, 2), (2, 3), (0, 4), (40, 1), (2, 3)]
    served(build, [{"words:0": RNG.choice([b"a", b"bc"], shape).astype(object)} for shape in shapes])


def test_a_remembered_result_is_the_callers_to_change_and_an_error_names_its_node():
    def build():
        words = tf1.placeholder(tf.string, [None], "words")
        size = tf.shape(words) + 1
        return size, tf.tile(words, size), tf.reshape(words, [2, -1], name="halves")

    graph, fetches = graph_of(build)
    with jaxops.Session(imported(graph)) as session:
        for _ in range(3):
            size, tiled, _ = session.run(fetches, {"words:0": ["a", "b"]})
            assert size.tolist() == [3] and len(tiled) == 6
            size[:] = 0
        with pytest.raises(errors.InvalidArgumentError, match="'halves'"):
            session.run(fetches, {"words:0": ["a"]})


@pytest.mark.parametrize("rewritten", [True, False])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrt_n"])
def test_a_sparse_lookup_needs_no_unique(combiner, rewritten, monkeypatch):
    def build():
        distinct, places = tf.unique(tf1.placeholder(tf.int64, [6], "ids"))
        combine = getattr(tf.sparse, f"segment_{combiner}")
        return combine(tf.gather(floats(5, 3), distinct), places, [0, 0, 0, 2, 3, 3])

    if not rewritten:
        monkeypatch.setattr(lower, "drop_needless_uniques", lambda program: None)
    explained = served(build, [{"ids:0": [4, 4, 1, 0, 1, 4]}, {"ids:0": [2] * 6}])
    assert ("Unique" in explained) != rewritten


def test_light_work_between_host_stages_stops_compiling_once_its_shapes_vary():
    def build():
        numbers = tf.strings.to_number(tf1.placeholder(tf.string, [None], "words"))
        return numbers + tf.square(tf1.placeholder(tf.float32, [None], "x"))

    requests = [{"words:0": ["2"] * n, "x:0": np.arange(n, dtype=np.float32)} for n in range(2000, 2006)]
    assert "NumPy, since its shapes vary" in served(build, requests)


def test_suppression_after_a_mask_that_may_be_empty_is_one_program():
    def build():
        scores = tf1.placeholder(tf.float32, [12], "scores")
        boxes, kept = tf.constant(floats(12, 4)), scores > 0
        return tf.image.non_max_suppression(tf.boolean_mask(boxes, kept), tf.boolean_mask(scores, kept), 5)

    explained = served(build, [{"scores:0": floats(12) + shift} for shift in (0, -9, 9)])
    assert "host" not in explained and "compilations: 1" in explained


def test_a_dead_output_of_constants_is_not_taken_for_an_array():
    graph, fetches = graph_of(lambda: tf.identity(tf.raw_ops.Switch(data=[1, 2], pred=True)[0]))
    with jaxops.Session(imported(graph)) as session, pytest.raises(errors.InvalidArgumentError):
        session.run(fetches)


@pytest.mark.parametrize("with_network", [True, False])
def test_a_mask_of_ids_is_made_where_the_ids_go(with_network):
    def build():
        words = tf.strings.split(tf1.placeholder(tf.string, [None], "lines")).to_tensor()
        ids = tf.strings.to_hash_bucket_fast(words, 7)
        mask = tf.cast(tf.not_equal(ids, 0), tf.float32)
        mean = tf.reduce_sum(tf.nn.softmax(tf.cast(ids, tf.float32)) * mask, 1, keepdims=True)
        return tf.nn.softmax(mean @ tf.constant(floats(1, 3)) if with_network else mean)

    requests = [{"lines:0": np.array([b"a b c", b"d e", b"f"][:count], object)} for count in (2, 3, 1)]
    assert ("NotEqual" in served(build, requests).partition("device")[0]) != with_network


def test_the_host_reshapes_a_mask_that_it_gets_anyway():
    def build():
        mask = tf.matmul(tf1.placeholder(tf.float32, [None, 3], "x"), floats(3, 2)) > 0
        return [tf.strings.as_string(each) for each in (mask, tf.reshape(mask, [-1]))]

    explained = served(build, [{"x:0": floats(rows, 3)} for rows in (4, 0, 7)])
    assert "Reshape: " in explained.partition("host")[2]
