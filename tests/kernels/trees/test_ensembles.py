"""What TensorFlow cannot be asked: tracing, and the input on which its kernels crash."""

import jax
import numpy as np
import pytest
from google.protobuf import text_format

import jaxops
from jaxops import errors, raw_ops
from jaxops.kernels.trees.tree import new_message
from jaxops.kernels.variables.handles import ANONYMOUS

SPLIT = "bucketized_split { threshold: 1 left_id: 1 right_id: 2 }"
BUCKETS = np.arange(4, dtype=np.int32)


def stump(root=SPLIT, left=-1, rest="tree_weights: 2 tree_metadata {}"):
    leaves = f"nodes {{ leaf {{ scalar: {left} }} }} nodes {{ leaf {{ scalar: 3 }} }}"
    text = f"trees {{ nodes {{ {root} }} {leaves} }} {rest}"
    return text_format.Parse(text, new_message("TreeEnsemble")).SerializeToString()


def created(serialized):
    handle = raw_ops.BoostedTreesEnsembleResourceHandleOp(shared_name=ANONYMOUS)
    raw_ops.BoostedTreesCreateEnsemble(handle, 0, serialized)
    return handle


def predict(handle, buckets=BUCKETS):
    return raw_ops.BoostedTreesPredict(handle, [buckets], logits_dimension=1)[:, 0]


def grow(handle, nodes, gains, kind=b"EQUALITY_DEFAULT_RIGHT", pruning=0):
    zeros, ones = [[0] * len(nodes)], [np.ones((len(nodes), 1), np.float32)]
    split = zeros, zeros, [nodes], [gains], zeros, ones, ones, [[kind] * len(nodes)]
    raw_ops.BoostedTreesUpdateEnsembleV2(handle, *split, 1, 1.0, pruning)


def test_raw_ops_bucketize_and_predict_under_jit():
    handle = created(stump())

    @jax.jit
    def run(x, boundaries):
        (buckets,) = raw_ops.BoostedTreesBucketize([x], [boundaries])
        return buckets, predict(handle, buckets)

    buckets, logits = run(np.float32([np.nan, -0.0, 1, 1.5, np.inf]), np.float32([0, 1, 2]))
    assert buckets.tolist() == [0, 0, 1, 2, 2] and logits.tolist() == [-2, -2, -2, 6, 6]


@pytest.fixture
def session():
    """`after` predicts from features that wait for `replace`."""
    text = """
    node { name: "handle" op: "BoostedTreesEnsembleResourceHandleOp" }
    node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_INT32 } } }
    node { name: "trees" op: "Placeholder" attr { key: "dtype" value { type: DT_STRING } } }
    node { name: "stamp" op: "Placeholder" attr { key: "dtype" value { type: DT_INT64 } } }
    node { name: "create" op: "BoostedTreesCreateEnsemble" input: ["handle", "stamp", "trees"] }
    node { name: "replace" op: "BoostedTreesDeserializeEnsemble" input: ["handle", "stamp", "trees"] }
    node { name: "late" op: "Abs" input: ["x", "^replace"] attr { key: "T" value { type: DT_INT32 } } }
    """
    for name, features in [("logits", "x"), ("after", "late")]:
        text += f"""node {{ name: "{name}" op: "BoostedTreesPredict" input: ["handle", "{features}"]
            attr {{ key: "num_bucketized_features" value {{ i: 1 }} }}
            attr {{ key: "logits_dimension" value {{ i: 1 }} }} }}"""
    with jaxops.Session(jaxops.load_graph(text.encode())) as session:
        yield session


def test_a_session_sees_each_change_and_a_function_keeps_its_ensemble(session):
    with pytest.raises(errors.UnimplementedError, match="not created yet"):
        jaxops.convert(session, inputs="x:0", outputs="logits:0")
    session.run("create", {"stamp:0": 0, "trees:0": stump()})
    f = jaxops.convert(session, inputs="x:0", outputs="logits:0")
    for left in (4, 5):
        logits = session.run("after:0", {"stamp:0": 1, "trees:0": stump(left=left), "x:0": BUCKETS})
        assert logits[:, 0].tolist() == [2 * left, 2 * left, 6, 6]
    assert jax.jit(f)(f.state, BUCKETS)[0][0][:, 0].tolist() == [-2, -2, 6, 6]


@pytest.mark.parametrize(
    "root",
    [
        "bucketized_split { feature_id: 1 left_id: 1 right_id: 2 }",
        "categorical_split { dimension_id: 1 left_id: 1 right_id: 2 }",
        "bucketized_split { left_id: 1 right_id: 3 }",
        "bucketized_split { left_id: 1 right_id: 0 }",
        "dense_split { left_id: 1 right_id: 2 }",
    ],
)
def test_a_split_that_cannot_be_followed_is_an_error(root):
    handle = created(stump(root))
    with pytest.raises(errors.InvalidArgumentError, match="reaches no leaf"):
        predict(handle)
    with pytest.raises(errors.InvalidArgumentError, match="reaches no leaf"):
        raw_ops.BoostedTreesTrainingPredict(handle, [0] * 4, [-1] * 4, [BUCKETS], logits_dimension=1)


@pytest.mark.parametrize(
    ("message", "step"),
    [
        ("node 9 is not in", lambda handle: grow(handle, [1, 9], [1.0, 1.0])),
        ("no split type", lambda handle: grow(handle, [1], [1.0], b"other")),
        ("gains has 1 rows", lambda handle: grow(handle, [1, 2], [1.0])),
        ("not a TreeEnsemble", lambda handle: raw_ops.BoostedTreesDeserializeEnsemble(handle, 4, b"\xff")),
    ],
)
def test_a_step_that_fails_changes_nothing(message, step):
    handle = created(stump())
    with pytest.raises(errors.OpError, match=message):
        step(handle)
    assert [x.item() for x in raw_ops.BoostedTreesSerializeEnsemble(handle)] == [0, stump()]


def test_categorical_splits_are_pruned():
    handle = created(stump())
    grow(handle, [1, 2], [-1.0, 1.0], pruning=2)
    assert predict(handle).tolist() == [-2, -2, 8, 8]
    change, _, _ = raw_ops.BoostedTreesTrainingPredict(handle, [0, 0], [3, 6], [[0, 3]], logits_dimension=1)
    assert change.tolist() == [[-2], [0]]


@pytest.mark.parametrize(("node", "bucket"), [(2, 0), (0, 3), (0, -2)])
def test_statistics_out_of_range_are_an_error(node, bucket):
    with pytest.raises(errors.InvalidArgumentError, match="is not in"):
        raw_ops.BoostedTreesAggregateStats([node], [[1.0]], [[1.0]], [[bucket]], max_splits=2, num_buckets=2)
