import time

import numpy as np
import pytest
import tensorflow as tf

import jaxops

from oracle import built, tf1


def test_an_assertion_shows_its_data():
    def build():
        x = tf1.placeholder(tf.int32, [4], "x")
        return tf.raw_ops.Assert(condition=tf.reduce_all(x > 0), data=["must be {positive}", x], name="guard")

    graph, name = built(build)
    with pytest.raises(
        jaxops.errors.InvalidArgumentError, match=r"'guard'.*\[must be {positive}\] \[1 0 2\.\.\.\]"
    ):
        jaxops.Session(graph).run(name, {"x:0": [1, 0, 2, 3]})


def test_printing(capsys, tmp_path):
    def build():
        printed = tf.raw_ops.Print(input=1, data=[[4, 5]], message="seen ", first_n=2)
        return printed, tf.print("a", [1, 2], output_stream=f"file://{tmp_path}/log")

    graph, names = built(build)
    session = jaxops.Session(graph)
    assert [session.run(names)[0] for _ in range(3)] == [1, 1, 1]
    assert capsys.readouterr().err == "seen [4 5]\n" * 2
    assert (tmp_path / "log").read_text() == "a [1, 2]\n" * 3
    with pytest.raises(jaxops.errors.PermissionDeniedError):
        jaxops.Session(graph, allow_read=[]).run(names)


def test_the_time():
    assert time.time() <= jaxops.raw_ops.Timestamp() <= time.time()


@pytest.mark.parametrize("op", ["PyFunc", "PyFuncStateless", "EagerPyFunc"])
def test_py_func_runs_the_callable_supplied(op):
    def build():
        x = tf1.placeholder(tf.float32, name="x")
        return getattr(tf.raw_ops, op)(input=[x * 2, "s"], token="mine", Tout=[tf.float32, tf.string])

    graph, names = built(build)
    session = jaxops.Session(graph, py_funcs={"mine": lambda x, s: (np.linalg.inv(x), s + b"!")})
    assert session.run(names, {"x:0": [[1.0]]}) == [0.5, b"s!"]
    with pytest.raises(jaxops.errors.InvalidArgumentError, match="LinAlgError"):
        session.run(names, {"x:0": [[0.0]]})
    with pytest.raises(jaxops.errors.NotFoundError, match=r"py_funcs=.'mine'"):
        jaxops.Session(graph).run(names, {"x:0": 1.0})
