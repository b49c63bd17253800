import collections
import concurrent.futures
import subprocess
import sys

import jax
import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors

from oracle import agree, built, floats, stages, tf1


@pytest.fixture
def session():
    def build():
        v = tf.Variable([1.0, 2.0], name="v")
        x, at = tf1.placeholder(tf.float32, [2], "x"), tf1.placeholder_with_default(0, [], "at")
        tf.identity(v.assign(x, name="set"), name="stored")
        tf.gather(tf.identity(v.assign_add(x * 2)), at, name="step")
        tf.multiply(x, 2, name="double")
        tf.identity(v.read_value(), name="value")
        return v.initializer

    graph, initializer = built(build)
    with jaxops.Session(graph) as session:
        session.run(initializer)
        yield session


def test_fetches_keep_their_nesting(session):
    pair = collections.namedtuple("pair", "node tensor")
    result = session.run({"a": [pair("double", session.graph.tensor("at:0"))]}, {"x": [1, 2]})
    assert result == {"a": [pair(None, 0)]} and isinstance(result["a"][0].tensor, np.int32)


@pytest.mark.parametrize(
    ("fetch", "feeds", "error", "message"),
    [
        ("step:0", {}, errors.InvalidArgumentError, "placeholder 'x:0'"),
        ("step:0", {"x:0": [1, 2, 3]}, errors.InvalidArgumentError, r"expected shape \[2\], got \[3\]"),
        ("step:0", {"x:0": ["a", "b"]}, errors.InvalidArgumentError, "expected float32, got strings"),
        ("step:0", {"x:0": [1, 2], "at:0": 0.5}, errors.InvalidArgumentError, "expected int32"),
        ("step:0", {"x:0": [1, 2], "x": [1, 2]}, errors.InvalidArgumentError, "fed twice"),
        ("step:0", {"x:0": [1, 2], "at:0": 2}, errors.InvalidArgumentError, r"'step'.* 2 is not in \[0, 2\)"),
        ("stepp:0", {}, errors.NotFoundError, "step"),
        ("step:1", {}, errors.NotFoundError, "has 1 outputs"),
    ],
)
def test_a_failed_run_says_why_and_changes_nothing(session, fetch, feeds, error, message):
    with pytest.raises(error, match=message):
        session.run(fetch, feeds)
    assert session.run("value:0").tolist() == [1, 2]


def test_the_callers_arrays_and_the_variables_are_separate(session):
    fed = np.float32([5, 6])
    fetched = session.run("stored:0", {"x:0": fed})
    fed[:] = 0
    before = session.run("value:0")
    session.run("step:0", {"x:0": [1, 1]})
    assert fetched.tolist() == before.tolist() == [5, 6]
    before[:] = 0
    assert session.run("value:0").tolist() == [7, 8]


def test_a_picture_may_be_fed_turned_or_flipped():
    graph, x = built(lambda: tf1.placeholder(tf.float32))
    picture = np.arange(60, dtype=np.float32).reshape(4, 5, 3)
    with jaxops.Session(graph) as session:
        for view in picture.swapaxes(0, 1), picture[:, ::-1], picture[..., ::-1], picture[::2, 1:], picture.T:
            np.testing.assert_array_equal(session.run(x, {x: view}), view, strict=True)


def test_threads_lose_no_update(session):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session.run("step:0", {"x:0": [1, 1]}), range(100)))
    assert session.run("value:0").tolist() == [201, 202]


def test_a_closed_session_refuses(session):
    session.close()
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        session.run("value:0")


def test_any_batch_size_static_feeds_and_64_bits():
    def build():
        x, shape = tf1.placeholder(tf.float64, [None, 2]), tf1.placeholder(tf.int64, [None])
        y = [tf.reshape(tf.tanh(x), shape * 1), tf.cast(x, tf.int64) * 2**40, tf.range(tf.reduce_sum(x * x))]
        return [
            (y, {x: floats(n, 2, dtype=np.float64), shape: s}) for n, s in ((1, [2]), (3, [2, 3]), (0, [0]))
        ]

    agree(build)
    assert jax.numpy.ones(1).dtype == np.float32


def test_host_ops_run_between_compiled_stages():
    def build():
        ids = tf.strings.to_number(tf1.placeholder(tf.string, [None], "x"), tf.int32)
        return tf.as_string(tf.nn.softmax(tf.gather(floats(4, 2), ids)), precision=2)

    agree(lambda: [(build(), {"x:0": ["3", "1"]})])
    graph, name = built(build)
    assert stages(jaxops.Session(graph), name, ["x:0"]) == ["host", "device", "host"]


def text_graph(*nodes):
    return jaxops.load_graph("\n".join(f"node {{ {node} }}" for node in nodes).encode())


FLOAT = "attr { key: 'T' value { type: DT_FLOAT } }"


def test_unknown_ops_are_listed_together_and_only_if_needed():
    graph = text_graph(
        "name: 'a' op: 'Foo'", "name: 'b' op: 'Bar'", f"name: 'c' op: 'AddV2' input: ['a', 'b'] {FLOAT}"
    )
    with pytest.raises(errors.UnimplementedError, match=r"Bar \(node 'b'\), Foo \(node 'a'\)"):
        jaxops.Session(graph).run("c:0")
    assert jaxops.Session(graph).run("c:0", {"a:0": 1.0, "b:0": 2.0}) == 3


def test_a_cycle_is_named():
    graph = text_graph(f"name: 'a' op: 'Neg' input: 'b' {FLOAT}", f"name: 'b' op: 'Neg' input: 'a' {FLOAT}")
    with pytest.raises(errors.InvalidArgumentError, match="cycle, 'a' <- 'b'"):
        jaxops.Session(graph).run("a:0")


def test_a_deep_graph_needs_no_recursion():
    graph = text_graph(*(f"name: 'n{i}' op: 'Identity' input: 'n{i - 1}' {FLOAT}" for i in range(5000)))
    assert jaxops.Session(graph).run("n4999:0", {"n0:0": 2.0}) == 2


def test_a_huge_tensor_is_refused_before_it_is_allocated():
    graph, name = built(lambda: tf.fill(tf1.placeholder(tf.int32, [2], "shape"), 1.0) + 1)
    with pytest.raises(errors.ResourceExhaustedError, match="limit"):
        jaxops.Session(graph).run(name, {"shape:0": [2**20, 2**20]})


def test_importing_loads_no_heavy_library():
    heavy = "{'tensorflow', 'optax', 'typer', 'rich', 'PIL', 'fsspec', 'scipy'}"
    code = f"import sys, jax; old = {{*sys.modules}}; import jaxops; print({heavy} & {{*sys.modules}} - old)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
