"""Programs whose sizes depend on data, under jit, grad and vmap and in a Session, against TensorFlow."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tensorflow as tf
from sized_programs import KEPT, PROGRAMS, W, suppress_then_pad

import jaxops
from jaxops import errors


def x_for(n):
    return np.random.default_rng(n.sum()).normal(size=(6, 3)).astype(np.float32)


def assert_close(got, want):
    np.testing.assert_allclose(got, tf.convert_to_tensor(want), 2e-4, 2e-5, strict=True)


def concrete(name):
    specs = tf.TensorSpec([6, 3], name="x"), tf.TensorSpec([6], tf.int32, "n")
    return tf.function(PROGRAMS[name][0]).get_concrete_function(*specs)


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_program_serves_every_size(name):
    theirs = concrete(name)
    f = jaxops.convert(theirs, checks=True, **PROGRAMS[name][1])

    def loss(x, n):
        result, state = f(f.state, x, n)
        return jnp.sin(getattr(result, "padded", result)).sum(), (result, state)

    step = jax.jit(jax.grad(loss, has_aux=True))
    lowered = jax.export.export(jax.jit(lambda *args: loss(*args)[0]), platforms=["tpu", "cuda"])
    assert not re.search("callback", lowered(x_for(KEPT[0]), KEPT[0]).mlir_module())
    session = jaxops.Session(jaxops.load_graph(theirs.graph.as_graph_def().SerializeToString()))
    for n in KEPT:
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(x_for(n)))
            total = tf.reduce_sum(tf.sin(want := theirs(x, tf.constant(n))))
        slope, (result, state) = step(x.numpy(), n)
        f.check(state)
        assert_close(np.asarray(result), want)
        assert_close(session.run(theirs.outputs[0].name, {"x:0": x.numpy(), "n:0": n}), want)
        if name not in (
            "stitched_anywhere",
            "ctc_cost",
            "sparse_structure",
        ):  # for which TensorFlow's own gradient differs
            assert_close(slope, tape.gradient(total, x, unconnected_gradients="zero"))


LISTS = ["uneven_pieces_joined", "uneven_pieces_split", "list_at_masked_places", "scanned_over_masked_rows"]
OTHERS = [
    "hard_negatives",
    "embedding_bag",
    "cache_until_a_break",
    "collected_in_a_loop",
    "resized_and_pooled",
]


@pytest.mark.parametrize(
    "name, control_flow",
    [(x, 2) for x in LISTS + OTHERS] + [(x, 1) for x in LISTS],
    indirect=["control_flow"],
)
def test_a_graphs_own_gradient_compiles_with_no_bound_from_the_user(name, control_flow):
    with tf.Graph().as_default() as graph:
        x, n = tf.compat.v1.placeholder(tf.float32, [6, 3], "x"), tf.compat.v1.placeholder(tf.int32, [6], "n")
        y = tf.autograph.to_graph(PROGRAMS[name][0])(x, n)
        fetches = [y.name, tf.convert_to_tensor(tf.gradients(tf.sin(y), x)[0]).name]
    ours = jaxops.load_graph(graph.as_graph_def().SerializeToString())
    f = jaxops.convert(ours, inputs=["x:0", "n:0"], outputs=fetches, checks=True)
    compiled, session = jax.jit(f), tf.compat.v1.Session(graph=graph)
    for counts in KEPT:
        results, state = compiled(f.state, x_for(counts), counts)
        f.check(state)
        for got, want in zip(results, session.run(fetches, {x: x_for(counts), n: counts}), strict=True):
            assert_close(np.asarray(got), want)


@pytest.mark.parametrize("draw", ["shuffle", "categorical"])
def test_random_ops_take_masked_rows(draw):
    def drawn(x, n):
        if draw == "shuffle":
            return tf.random.experimental.stateless_shuffle(tf.boolean_mask(x, n > 0), [1, 2])
        return tf.random.stateless_categorical(tf.boolean_mask(x, n > 0), 4, [1, 2], tf.int32)

    f = jaxops.convert(drawn, x_for(KEPT[0]), KEPT[0])
    for n in KEPT:
        assert_close(np.asarray(jax.jit(f)(f.state, x_for(n), n)[0]), drawn(x_for(n), n))


def test_sizes_are_not_taken_as_equal_where_the_op_lets_them_differ():
    def steps(x, n):
        count = tf.shape(tf.boolean_mask(x, n > 0))[0]
        return tf.range(0, count * 3, count)

    f = jaxops.convert(steps, x_for(KEPT[0]), KEPT[0], checks=True)
    assert jax.jit(f)(f.state, x_for(KEPT[0]), KEPT[0])[0].trim().tolist() == [0, 4, 8]
    with pytest.raises(errors.OpError, match="delta must not be 0"):
        f.check(jax.jit(f)(f.state, x_for(KEPT[1]), KEPT[1])[1])


def test_a_list_that_is_cut_and_lengthened_again_has_unset_elements():
    def resized(x, n):
        items = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[3])
        for size in (tf.minimum(n[0], 3), 4):
            items = tf.raw_ops.TensorListResize(input_handle=items, size=size)
        return tf.raw_ops.TensorListStack(input_handle=items, element_shape=[3], element_dtype=tf.float32)

    f = jaxops.convert(resized, x_for(KEPT[0]), KEPT[0])
    for n in KEPT:
        assert_close(np.asarray(jax.jit(f)(f.state, x_for(n), n)[0]), resized(x_for(n), n))


def test_a_loose_bound_on_a_loop_costs_steps_only_in_its_derivative():
    def root(x):
        y = x
        for _ in tf.range(90_000):
            y = (y + x / y) / 2
            if tf.abs(y * y - x) < 1e-5:
                break
        return y

    f = jaxops.convert(root, x := np.float32(4))

    def ours(x):
        return f(f.state, x)[0]

    assert "scan" not in str(jax.make_jaxpr(ours)(x))
    np.testing.assert_allclose(jax.vmap(ours)(np.float32([4, 9])), [2, 3], 1e-5)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(ours))(x), [2, 1 / 4], 1e-4)
    np.testing.assert_allclose(jax.hessian(ours)(x), -1 / 32, 1e-3)


@pytest.mark.parametrize("name", ["masked_rows", "two_uniques", "growing_prefix"])
def test_vmap_and_forward_mode(name):
    theirs = concrete(name)
    f, xs = jaxops.convert(theirs), np.stack([*map(x_for, KEPT)])
    results = jax.jit(jax.vmap(lambda x, n: f(f.state, x, n)[0]))(xs, np.stack(KEPT))
    for at, n in enumerate(KEPT):
        assert_close(jax.tree.map(lambda leaf, at=at: leaf[at], results).trim(), theirs(xs[at], n))
    with pytest.raises(ValueError, match="a batch"):
        results.trim()

    def total(x, n):
        return f(f.state, x, n)[0].padded.sum()

    forward, reverse = (jax.jit(mode(total))(xs[0], KEPT[0]) for mode in (jax.jacfwd, jax.grad))
    np.testing.assert_allclose(forward, reverse, 1e-4, 1e-5)


def test_a_size_with_no_bound_is_refused_by_node_with_the_remedy():
    f = jaxops.convert(concrete("repeated"))
    with pytest.raises(errors.UnimplementedError, match=r"node '.*' \(\w+\).*max_size="):
        jax.jit(f)(f.state, x_for(KEPT[0]), KEPT[0])


@pytest.mark.parametrize("checks", [False, True])
def test_outgrowing_a_bound_is_never_silent(checks):
    f = jaxops.convert(concrete("repeated"), max_size=2, checks=checks)
    f.check(jax.jit(f)(f.state, x_for(KEPT[3]), KEPT[3])[1])
    with pytest.raises(errors.ResourceExhaustedError, match="max_size=2"):
        f.check(jax.jit(f)(f.state, x_for(KEPT[2]), KEPT[2])[1])


def test_a_trainer_raises_when_a_bound_is_outgrown():
    w = tf.Variable(1.0)
    f = jaxops.convert(lambda n: w * tf.reduce_sum(tf.ones([n])), np.int32(1), max_size=4)
    trainer = jaxops.train.Trainer(f, lambda total, _: total, optax.sgd(1.0))
    assert trainer.fit([(np.int32(3), None)], progress=False).tolist() == [3]
    with pytest.raises(errors.ResourceExhaustedError, match="max_size=4"):
        trainer.fit([(np.int32(5), None)], progress=False)


@pytest.mark.parametrize("steps", [3, 2000])
def test_a_value_that_grows_by_a_known_amount_ends_as_a_plain_array(steps):
    def grown(x):
        shapes = [tf.TensorShape([]), tf.TensorShape([None])]
        return tf.while_loop(
            lambda i, _: i < steps, lambda i, y: (i + 1, tf.concat([y, y[-1:] + 1], 0)), [0, x], shapes
        )[1]

    f = jaxops.convert(grown, start := np.zeros(1, np.float32))
    assert len(jax.make_jaxpr(f)(f.state, start).eqns) < 40
    assert jax.jit(f)(f.state, start)[0].tolist() == list(range(steps + 1))


def test_a_loop_whose_sizes_follow_from_its_counter_still_gives_a_plain_array():
    def prefix(x):
        shapes = [tf.TensorShape([]), tf.TensorShape([None])]
        return tf.while_loop(lambda i, _: i < 4, lambda i, _: (i + 1, x[:i]), [0, x], shapes)[1]

    f = jaxops.convert(prefix, x := np.arange(6, dtype=np.float32))
    assert jax.jit(f)(f.state, x)[0].tolist() == [0, 1, 2]


def session_of(function, *specs):
    theirs = tf.function(function).get_concrete_function(*specs)
    session = jaxops.Session(jaxops.load_graph(theirs.graph.as_graph_def().SerializeToString()))
    names = [tensor.name for tensor in theirs.inputs]

    def run(*args):
        assert_close(session.run(theirs.outputs[0].name, dict(zip(names, args))), theirs(*args))
        return session.explain(theirs.outputs[0].name, names)

    return run


def test_a_session_compiles_once_for_every_count_and_then_in_buckets():
    run = session_of(suppress_then_pad, tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.int32))
    assert all("compilations: 1" in (text := run(x_for(n), n)) and "host" not in text for n in KEPT)
    texts = [run(x_for(KEPT[0])[:rows], KEPT[0][:rows]) for rows in (5, 3, 4)]
    assert "compilations: 2" in texts[-1] and "bucket: " in texts[-1]


def test_a_session_goes_to_the_host_when_its_guess_is_outgrown():
    run = session_of(
        lambda x, ids: tf.math.segment_sum(x, ids), tf.TensorSpec([3]), tf.TensorSpec([3], tf.int32)
    )
    assert "host" not in run(W[0], np.int32([0, 0, 2]))
    assert "host" in run(W[0], np.int32([0, 5, 9]))


def test_a_session_goes_to_the_host_where_a_bound_is_loose():
    run = session_of(lambda x: tf.boolean_mask(x, x[:, 0] > 2) @ W, tf.TensorSpec([None, 3]))
    assert "so loose" in run(np.random.default_rng(0).normal(size=(50_000, 3)).astype(np.float32))


def test_a_session_grows_its_guess_at_a_loops_steps():
    def halvings(x):
        found = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[])
        while x > 1:
            found, x = found.write(found.size(), x), x - 1
        return found.stack()

    run = session_of(halvings, tf.TensorSpec([]))
    texts = [run(np.float32(steps)) for steps in (0, 30, 200, 5)]
    assert "host" not in texts[-1] and "compilations: 2" in texts[-1]


def test_a_list_in_a_loop_that_breaks_early_takes_no_room_for_all_its_steps():
    def search(x):
        found = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[])
        for i in tf.range(50_000):
            found = found.write(i, x)
            x -= 1
            if x < 1:
                break
        return found.stack()

    f = jaxops.convert(search, x := np.float32(3), max_size=8)
    result, _ = jax.jit(f)(f.state, x)
    assert result.padded.shape == (8,) and result.trim().tolist() == [3, 2, 1]
    run = session_of(search, tf.TensorSpec([]))
    assert "compilations: 2" in [run(np.float32(steps)) for steps in (3, 200)][-1]  # it outgrew a guess
