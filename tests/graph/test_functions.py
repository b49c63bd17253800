import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import ops, raw_ops
from jaxops.errors import InvalidArgumentError

from oracle import floats


@pytest.mark.parametrize("value", [2.0, -2.0])
def test_cond_captures_and_runs_only_one_branchs_effects(scope, both, value):
    x, count = ops.placeholder(scope, dtype="float32", shape=[]), jaxops.Variable(10, scope)

    def positive():
        count.assign_add(1)
        count.assign(count * 2)
        return {"y": ops.cond(x > 1, lambda: x * 3, lambda: x), "n": count}

    result = ops.cond(x > 0, positive, lambda: {"y": 0, "n": count})
    after = count.read(scope.with_control_dependencies(result["y"]))
    expected = [{"y": 6, "n": 22}, 22] if value > 0 else [{"y": 0, "n": 10}, 10]
    assert both([result, after], {x: value}) == expected


def test_a_branch_waits_for_outer_control_inputs(scope, both):
    v = jaxops.Variable(1, scope)
    later = scope.with_control_dependencies(v.assign(5))
    assert both(ops.switch_case(1, [lambda: 0, lambda: ops.identity(v, later)], scope)) == 5


def test_while_loop_with_a_variable_a_bound_and_a_growing_shape(scope, both):
    limit, total = ops.placeholder(scope, dtype="int32", shape=[]), jaxops.Variable(0, scope)

    def body(i, seen):
        total.assign_add(i)
        return i + 1, ops.concat_v2([seen, [total]], 0)

    i, seen = ops.while_loop(lambda i, _: i < limit, body, (0, np.zeros(0, np.int32)), scope)
    assert (i.shape, seen.shape) == ((), (None,))
    capped = ops.while_loop(lambda n: n < 100, lambda n: n * 2, limit, maximum_iterations=3)
    got = both([seen, capped], {limit: 4})
    assert got[0].tolist() == [0, 1, 3, 6] and got[1] == 32


def test_a_function_is_defined_once_and_may_be_an_attribute(scope, both):
    w = jaxops.Variable(floats(3, 3), scope)
    layer = ops.function(lambda x: ops.tanh(x @ w))
    y = layer(layer(ops.constant(floats(2, 3), scope)))
    assert y.shape == (2, 3) and len(scope.graph.as_graph_def().library.function) == 1
    one = ops.constant(1.0, scope)
    chosen = ops.If().then_branch(lambda x: x + one).else_branch(lambda x: -x).build(True, [2.0], scope)
    counted = ops.while_([1], scope, cond=lambda i: i < 9, body=lambda i: i * 2)
    called = ops.partitioned_call([3], scope, f=ops.function(lambda i: i * i, ["int32"]))
    got = both([y, chosen, counted, called])
    np.testing.assert_allclose(
        got[0], np.tanh(np.tanh(floats(2, 3) @ floats(3, 3)) @ floats(3, 3)), rtol=1e-5
    )
    assert got[1:] == [3, 16, 9]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.cond(x > 0, lambda: x, lambda: x > 1), "different types"),
        (lambda x: ops.cond(x > 0, lambda: x, lambda: (x, x)), "different structures"),
        (lambda x: ops.while_loop(lambda x: x, lambda x: x, x), "boolean scalar"),
        (lambda x: ops.while_loop(lambda x: x > 0, lambda x: x > 0, x), "turns the types"),
        (lambda x: ops.cond(x > 0, lambda: jaxops.Variable(x), lambda: x), "outside the branch"),
        (lambda x: ops.function(abs, ["int32"])(x), "takes"),
        (lambda x: ops.partitioned_call([x], f="absent", Tout=[]), "no function"),
    ],
)
def test_misuse_leaves_no_function_behind(scope, build, message):
    with pytest.raises(jaxops.errors.OpError, match=message):
        build(ops.constant(1.0, scope))
    assert not scope.graph.as_graph_def().library.function


def test_a_tensor_cannot_leak_from_a_body(scope):
    x, leaked = ops.constant(1.0, scope), []
    ops.cond(True, lambda: leaked.append(x + 1), lambda: None, scope)
    with pytest.raises(InvalidArgumentError, match="return it from there"):
        leaked[0] + 1


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_raw_control_flow_ops_on_arrays(wrap):
    def compute(x):
        (a,) = raw_ops.If(cond=x > 0, input=[x], Tout=["float32"], then_branch=jnp.exp, else_branch=jnp.abs)
        (b,) = raw_ops.Case(branch_index=7, input=[x], Tout=["float32"], branches=[jnp.sin, jnp.square])
        _, c = raw_ops.While(input=[0, x], cond=lambda i, y: i < 70, body=lambda i, y: (i + 1, y + 1))
        (d,) = raw_ops.PartitionedCall(args=[x, 2.0], Tout=["float32"], f=jnp.multiply)
        (e,) = raw_ops.For(start=5, limit=0, delta=-2, input=[x], body=lambda i, y: y + i)
        return a, b, c, d, e

    assert wrap(compute)(jnp.float32(-3)) == (3, 9, 67, -6, 6)
