import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tensorflow as tf

import jaxops
from jaxops import Variable, gradients, minimize, ops
from jaxops.errors import InvalidArgumentError

from oracle import assert_same, floats, imported, tf1, tf_session

X, W = floats(4, 3), floats(3, 3, seed=1)


def run(scope, fetches, feeds=None, pure=True):
    """The values from a Session, after checking that the converted function gives the same."""
    feeds = feeds or {}
    with jaxops.Session(scope.graph) as session:
        session.run(scope.graph.initializer())
        values = session.run(fetches, feeds)
        if pure:
            f = jaxops.convert(session, inputs=list(feeds), outputs=fetches, max_iterations=20)
            for got, want in zip(jax.jit(f)(f.state, *feeds.values())[0], values):
                assert_same(got, want, 1e-4, narrowed=True)
    return values


def lists(x, w):
    rows = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[3])
    rows = tf.raw_ops.TensorListPushBack(input_handle=rows, tensor=w[0] ** 2)
    return tf.raw_ops.TensorListStack(input_handle=rows, element_shape=[3], element_dtype=tf.float32) ** 2


def ids():
    return tf.SparseTensor([[0, 0], [0, 1], [2, 0]], np.int64([1, 2, 1]), [3, 2])


def until_large(x, w, **bound):
    return tf.while_loop(lambda y: tf.norm(y) < 30, lambda y: [y * 1.5 + tf.tanh(y @ w)], [x], **bound)[0]


# What to differentiate, and whether it compiles whole.
MODELS = {
    "shared": (lambda x, w: tf.nn.relu(x @ w) * x + tf.reduce_max(x), True),
    "stopped": (lambda x, w: tf.stop_gradient(x @ w) * x @ w, True),
    "shapes": (lambda x, w: tf.reshape(tf.concat([x, w], 0), [tf.shape(x)[1], -1])[1:] ** 2, True),
    "several outputs": (lambda x, w: tf.math.top_k(x, 2).values * tf.split(x @ w, 3, 1)[1], True),
    "complex": (lambda x, w: tf.abs(tf.signal.fft(tf.complex(x, x @ w)) + 9), True),
    "cond": (lambda x, w: tf.cond(x[0, 0] > -5, lambda: tf.sin(x @ w), lambda: tf.sqrt(x)), True),
    "counted": (
        lambda x, w: tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.tanh(y @ w)), (0, x))[1],
        True,
    ),
    "bounded": (lambda x, w: until_large(x, w, maximum_iterations=12), True),
    "unbounded": (until_large, True),
    "scan": (lambda x, w: tf.scan(lambda h, row: tf.tanh(tf.linalg.matvec(w, h) + row), x), True),
    "nested": (
        lambda x, w: tf.map_fn(lambda r: tf.map_fn(tf.sin, r) * w[0], tf.scan(tf.multiply, x @ w)),
        True,
    ),
    "embedding bag": (
        lambda x, w: tf.nn.safe_embedding_lookup_sparse(
            w, ids(), tf.sparse.map_values(tf.exp, ids().with_values(x[0]))
        ),
        False,
    ),
    "lists": (lists, True),
    "host indices": (
        lambda x, w: tf.gather(x @ w, tf.strings.length(tf.as_string(x[:, 0] > 0)) - 3) ** 2,
        False,
    ),
    "mask": (lambda x, w: tf.reduce_sum(tf.boolean_mask(x @ w, x[:, 0] > 0) ** 2), False),
    "host in the path": (
        lambda x, w: tf.dynamic_partition(x @ w, tf.cast(x[:, 0] > 0, tf.int32), 2)[1] ** 2,
        False,
    ),
}


@pytest.mark.parametrize(
    ("name", "control_flow"),
    [(name, 2) for name in MODELS]
    + [(name, 1) for name in ("shared", "cond", "counted", "unbounded", "scan", "nested")],
    indirect=["control_flow"],
)
def test_gradients_of_a_loaded_graph_are_tensorflows(name, control_flow):
    model, pure = MODELS[name]
    with tf.Graph().as_default() as graph:
        x = tf1.placeholder(tf.float32, [4, 3])
        w = tf1.Variable(W, use_resource=control_flow == 2, name="w")
        y = model(x, w)
        scope = jaxops.Scope(imported(graph))
        wanted = [tf.convert_to_tensor(grad) for grad in tf.gradients(y, [x, w])]
    grads = gradients(scope.graph.tensor(y.name), [x.name, "w"])
    with tf_session(graph) as theirs, jaxops.Session(scope.graph) as ours:
        theirs.run(w.initializer), ours.run(w.initializer.name)
        results = [ours.run(grads, {x.name: X})]
        if pure:
            f = jaxops.convert(ours, inputs=x.name, outputs=grads, max_iterations=20)
            results.append(jax.jit(f)(f.state, X)[0])
        for result in results:
            for got, want in zip(result, theirs.run(wanted, {x: X})):
                assert_same(got, want, 2e-4)


def test_unconnected_inputs_get_none(scope):
    x, other, n = ops.constant(X, scope), Variable(W, scope), ops.constant(3, scope)
    for y in (x.stop_gradient(), ops.shape(x).cast("float32"), x.cast("int32").cast("float32"), x > 0):
        assert gradients(y, [x, other, n]) == [None] * 3
    assert gradients(x * n.cast("float32"), [other, n]) == [None, None]


def test_interior_tensors_several_losses_and_weights(scope):
    x = ops.placeholder(scope, dtype="float32", shape=[None, 3])
    h = x * x
    copy = ops.identity(h)
    grads = gradients([copy * 3, ops.sin(h), h], [x, h, copy, h], [None, X, 2.0])
    by_h = 3 + np.cos(X * X) * X + 2
    for got, want in zip(run(scope, grads, {x: X}), [by_h * 2 * X, by_h, np.full_like(X, 3), by_h]):
        assert_same(got, want)
    with pytest.raises(InvalidArgumentError, match="grad_ys"):
        gradients(h, x, W[:, :2])


def test_higher_orders_through_a_loop_and_inside_a_function(scope):
    v = Variable(2.0, scope)
    _, y = ops.while_loop(lambda i, y: i < 4, lambda i, y: (i + 1, y * v), (0, 1.0), scope)
    orders = [y]
    for _ in range(3):
        orders += gradients(orders[-1], v)
    inner = ops.function(lambda x: gradients(x * x * v, [x, v]))(ops.constant(3.0, scope))
    assert run(scope, orders + inner) == [16, 32, 48, 48, 12, 9]


def test_a_loop_that_grows_writes_and_runs_host_ops(scope):
    v, letters = Variable([1.0, 2.0], scope), Variable(0, scope)

    def grow(y):
        letters.assign_add(ops.string_length(ops.as_string(y[0])))
        return ops.concat_v2([y, y[-2:] * v], 0)

    (grad,) = gradients(ops.while_loop(lambda y: ops.size(y) < 6, grow, v), v)
    got = run(scope, [grad, letters.read(scope.with_control_dependencies(grad))], pure=False)
    assert (got[0].tolist(), got[1]) == ([6, 17], 16)


def test_the_forward_pass_runs_once_with_one_dropout_mask(scope):
    traces = []
    x = ops.placeholder(scope, dtype="float32", shape=[100])
    counted = jaxops.call_jax(lambda x: traces.append(1) or x, [x])
    y = counted * ops.floor(ops.random_uniform([100], scope, dtype="float32") + 0.5)
    (grad,) = gradients(y, x)
    traces.clear()
    kept, slopes = run(scope, [y, grad], {x: np.ones(100)}, pure=False)
    assert traces == [1] and 20 < kept.sum() < 80 and (kept == slopes).all()


@pytest.mark.parametrize("optimizer", [optax.adamw(0.1), optax.sgd(0.1), optax.noisy_sgd(0.1, key=0)])
def test_minimize_follows_optax_in_one_device_stage(scope, optimizer):
    x = ops.placeholder(scope, dtype="float32", shape=[None, 3])
    w, frozen = Variable(W, scope, name="w"), Variable(0.5, scope, name="frozen", trainable=False)
    loss = ops.mean(ops.tanh(x @ w + frozen) ** 2, [0, 1])
    train = minimize(loss, optimizer)
    params, losses = {"w": jnp.asarray(W)}, []
    state = optimizer.init(params)
    for _ in range(3):
        value, grads = jax.value_and_grad(lambda p: jnp.mean(jnp.tanh(X @ p["w"] + 0.5) ** 2))(params)
        updates, state = optimizer.update(grads, state, params)
        params, losses = optax.apply_updates(params, updates), [*losses, value]
    with jaxops.Session(scope.graph) as session:
        session.run(scope.graph.initializer())
        f = jaxops.convert(session, inputs=x, outputs=loss, targets=train)
        assert_same([session.run([loss.output(), train], {x: X})[0] for _ in losses], losses)
        (stage,) = session._prepare((loss.output(), train), (x,)).plan.stages
        assert stage.device.compilations == 1 and stage.fallback is None
    assert list(f.state.params) == ["w"] and "frozen" in f.state.buffers
    pure, step = f.state, jax.jit(f)
    for _ in losses:
        _, pure = step(pure, X)
    assert_same(pure.params["w"], params["w"])


@pytest.mark.parametrize("use_resource", [False, True])
def test_minimize_on_a_loaded_graph_follows_tensorflow(use_resource):
    with tf.Graph().as_default() as graph:
        w = tf1.Variable(W, use_resource=use_resource)
        loss = tf.reduce_sum(tf.tanh(tf.gather(w, [0, 2, 0]) @ w) ** 2)
        ours = jaxops.Session(imported(graph))
        theirs = tf1.train.MomentumOptimizer(0.01, 0.9).minimize(loss)
        init = tf1.global_variables_initializer()
    ours.run(w.initializer.name)
    train = minimize(ours.graph.tensor(loss.name), optax.sgd(0.01, 0.9))
    ours.run(ours.graph.initializer())
    with tf_session(graph) as session:
        session.run(init)
        for _ in range(3):
            session.run(theirs), ours.run(train)
        assert_same(ours.run(loss.name), session.run(loss))


def test_a_model_trained_by_minimize_saves_for_tensorflow(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(W)
    module.f = tf.function(lambda x: x @ module.w, input_signature=[tf.TensorSpec([4, 3])])
    tf.saved_model.save(module, tmp_path / "before", module.f)
    model = jaxops.load(tmp_path / "before")
    (x,), (y,) = (
        list(side.values()) for side in (model.default_signature().inputs, model.default_signature().outputs)
    )
    train = minimize(model.graph.tensor(y.name), optax.sgd(1.0, 0.9))
    model.session.run(model.graph.initializer())
    model.session.run(train, {x.name: X})
    model.save(tmp_path / "after")
    assert_same(tf.saved_model.load(tmp_path / "after").w.numpy(), W - X.sum(0)[:, None])
    assert b"_Jax" not in (tmp_path / "after/saved_model.pb").read_bytes()


def test_minimize_refuses_a_loss_without_variables(scope):
    with pytest.raises(InvalidArgumentError, match="no differentiable path"):
        minimize(Variable(1.0, scope).stop_gradient(), optax.sgd(0.1))


def test_call_jax_with_nests_and_unknown_sizes(scope, tmp_path):
    x = ops.placeholder(scope, dtype="float32", shape=[None, 3])
    result = jaxops.call_jax(lambda p, x: {"y": jnp.sin(x @ p["w"]), "n": jnp.argmax(x, 0)}, [{"w": W}, x])
    assert (result["y"].shape, result["n"].shape, result["n"].dtype) == ((None, 3), (3,), np.int32)
    loose = ops.placeholder(scope, dtype="float32", shape=[None, None])
    product = jaxops.call_jax(jnp.matmul, [loose, W])
    y, grad, got = run(scope, [result["y"], *gradients(result["y"], x), product], {x: X, loose: X})
    assert_same(y, np.sin(X @ W)), assert_same(grad, np.cos(X @ W) @ W.T), assert_same(got, X @ W)
    with pytest.raises(InvalidArgumentError, match="outputs="):
        scope.graph.save(tmp_path / "graph.pb")
    assert not list(tmp_path.iterdir())
