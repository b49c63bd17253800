"""Sizes that vary share padded programs, whose results are those of the exact shapes."""

import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors
from jaxops import padded as padded_arrays
from jaxops.executor.buckets import tightening
from jaxops.executor.stage_program import Learned

tf1 = tf.compat.v1
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def sessions(build, **options):
    """Two Sessions of one graph, with buckets and without. `build` gives the tensors to fetch."""
    with tf.Graph().as_default() as graph:
        fetches = [tf.convert_to_tensor(tensor).name for tensor in tf.nest.flatten(build())]
        start = tf1.global_variables_initializer().name
    loaded = jaxops.load_graph(graph.as_graph_def().SerializeToString())
    both = jaxops.Session(loaded, **options), jaxops.Session(loaded, buckets=False)
    for session in both:
        session.run(start)
    return (*both, fetches)


def placeholder(name, *shape, dtype=tf.float32):
    return tf1.placeholder(dtype, shape, name)


def programs_of(session, fetches, feeds):
    stages = session._prepare(tuple(fetches), tuple(feeds)).plan.stages
    return [stage.device.programs for stage in stages if "device" in vars(stage)][-1]


def agree(build, requests, **options):
    """Gives the explanation, after checking that every request has the results of its exact shapes."""
    padded, exact, fetches = sessions(build, **options)
    for feeds in requests:
        for got, want in zip(padded.run(fetches, feeds), exact.run(fetches, feeds), strict=True):
            np.testing.assert_allclose(got, want, 1e-4, 1e-5, strict=True)
    assert "bucket" not in exact.explain(fetches, feeds)
    return padded.explain(fetches, feeds)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_pooling_by_tiles_at_sizes_that_they_do_not_divide(padding):
    def build():
        x = placeholder("x", 1, None, None, 2)
        pools, sizes = [tf.nn.max_pool2d, tf.nn.avg_pool2d], [[2, 2], [3, 4]]
        tiles = [pool(x, size, size, padding) for pool in pools for size in sizes]
        return tiles, tf.gradients([tf.square(each) for each in tiles], x)

    requests = [{"x:0": normal(1, h, w, 2)} for h, w in [(5, 9), (15, 14), (16, 16), (2, 3), (7, 13)]]
    assert "no bucket" not in agree(build, requests)


def attention():
    x, mask = placeholder("x", None, None, 4), placeholder("mask", None, None)
    weights = tf.nn.softmax(tf.matmul(x, x, transpose_b=True) * mask[:, None])
    return tf.tensordot(weights @ x, normal(4, 3), 1), tf.shape(x), tf.reduce_mean(x)


def training_step():
    """Dropout, batch statistics and updates, all of which the padding must stay out of."""
    x = placeholder("x", None, 4)
    w, average = tf1.get_variable("w", initializer=normal(4, 3)), tf1.get_variable("m", initializer=normal(3))
    hidden = tf.nn.dropout(x @ w, 0.3, seed=5)
    mean, variance = tf.nn.moments(hidden, [0])
    loss = tf.reduce_mean(tf.sin((hidden - mean) * tf.math.rsqrt(variance + 0.1)))
    return loss, w.assign_sub(0.1 * tf.gradients(loss, w)[0]), average.assign(0.9 * average + 0.1 * mean)


def test_batch_and_length_share_a_few_programs():
    shapes = [(2, 5), (3, 7), (1, 3), (4, 2), (2, 8), (1, 6), (3, 1), (8, 8)]
    text = agree(attention, [{"x:0": normal(*shape, 4), "mask:0": normal(*shape)} for shape in shapes])
    assert "bucket: [n, m, 4] [n, m] with n from 2 to 8, m from 2 to 8" in text
    assert (
        "compilations: 4" in text
    )  # the first shape, that bucket, and one each for a batch and a length of 1


def test_random_streams_statistics_and_updates_are_those_of_the_exact_shapes():
    assert "bucket: [n, 4]" in agree(training_step, [{"x:0": normal(n, 4)} for n in (5, 3, 7, 2, 5, 6)])


def test_one_shape_has_no_bucket():
    assert "bucket" not in agree(training_step, [{"x:0": normal(5, 4)}] * 3)


def test_a_fed_size_becomes_a_symbol_too():
    def build():
        count, x = placeholder("count", dtype=tf.int32), placeholder("x", 2000)
        return tf.cumsum(tf.reshape(tf.tile(x, [count]), [-1, 2000]))

    text = agree(build, [{"count:0": count, "x:0": normal(2000)} for count in (3, 5, 2, 7, 4, 0, 1)])
    assert "compilations: 4" in text


def test_errors_are_those_of_the_exact_shapes():
    def build():
        x, ids = placeholder("x", None, 2), placeholder("ids", None, dtype=tf.int32)
        return tf.gather(tf.exp(x), ids), tf.reshape(x, [-1, 4])

    padded, _, fetches = sessions(build)
    for rows, count in ((4, 3), (6, 2)):
        padded.run(fetches, {"x:0": normal(rows, 2), "ids:0": [3] * count})
    with pytest.raises(errors.InvalidArgumentError, match=r"5 is not in \[0, 4\)"):
        padded.run(fetches, {"x:0": normal(4, 2), "ids:0": [0, 5]})  # within the bound, but past the size
    with pytest.raises(errors.InvalidArgumentError, match="Reshape"):
        padded.run(fetches, {"x:0": normal(5, 2), "ids:0": [0, 1]})
    assert padded.run(fetches, {"x:0": normal(8, 2), "ids:0": [7, 1]})[1].shape == (4, 4)
    assert "no bucket" not in padded.explain(fetches, ["x:0", "ids:0"])


def test_a_size_that_turns_out_to_be_one_broadcasts():
    def build():
        return tf.exp(placeholder("x", None)[::3]) + placeholder("y", None)

    agree(build, [{"x:0": normal(n), "y:0": normal(m)} for n, m in ((6, 2), (7, 3), (3, 4), (8, 3), (2, 5))])


@pytest.mark.parametrize("kind", ["fft", "variable"])
def test_what_cannot_be_padded_runs_at_exact_shapes_and_says_why(kind):
    def build():
        x = placeholder("x", None)
        if kind == "fft":
            return tf.abs(tf.signal.fft(tf.cast(x, tf.complex64)), "size")
        return tf.Variable([0.0], shape=[None]).assign(tf.exp(x))

    text = agree(build, [{"x:0": normal(n)} for n in (4, 6, 5)])
    assert "no bucket: " in text and kind in text.lower().partition("no bucket: ")[2]


def test_the_time_lost_to_padding_pays_for_tighter_programs(monkeypatch):
    monkeypatch.setattr(tightening.Tightener, "_room", lambda _: 0)
    monkeypatch.setattr(tightening, "_LAUNCH", 0)
    padded, exact, fetches = sessions(lambda: tf.nn.softmax(placeholder("x", None, 4), 0))

    def serve(sizes):
        for size in sizes:
            feeds = {"x:0": normal(size, 4)}
            np.testing.assert_allclose(padded.run(fetches, feeds), exact.run(fetches, feeds), 1e-5)
        programs.tightener.settle()

    for size in (250, 200):
        padded.run(fetches, {"x:0": normal(size, 4)})
    programs = programs_of(padded, fetches, ["x:0"])
    programs.compile_seconds = 1e6
    serve([19, 20] * 10)
    assert programs.compilations == 2
    programs.compile_seconds = 0
    serve([19, 20] * 10)
    assert "n from 2 to 20" in padded.explain(fetches, ["x:0"])
    programs.compile_seconds = 0
    serve([100] * 40)
    assert programs.launch(None, [normal(100, 4)], Learned()).__class__.__name__ == "Launch"


@pytest.mark.parametrize("launch, added", [(0, [20, 64, 128, 208, 256]), (1e6, [256])])
def test_the_first_tighter_programs_come_together_unless_the_padding_is_free(monkeypatch, launch, added):
    monkeypatch.setattr(tightening, "_LAUNCH", launch)
    padded, _, fetches = sessions(lambda: tf.nn.softmax(placeholder("x", None, 4), 0))
    for size in (250, 200):
        padded.run(fetches, {"x:0": normal(size, 4)})
    programs = programs_of(padded, fetches, ["x:0"])
    programs.compile_seconds = 1e-9
    for size in (*range(17, 21), *range(59, 65), *range(124, 129)):
        padded.run(fetches, {"x:0": normal(size, 4)})
    programs.tightener.settle()
    assert [line.split()[-1] for line in programs.describe()] == [*map(str, added)]


def crops():
    image, boxes = placeholder("image", 1, None, None, 3), placeholder("boxes", None, 4)
    cut = tf.image.crop_and_resize(image, boxes, tf.zeros_like(boxes[:, 0], tf.int32), [8, 8])
    return tf.nn.conv2d(cut, normal(3, 3, 3, 32), 1, "SAME")


@pytest.mark.parametrize("most, bounds", [(22, [8, 22, 32]), (32, [8, 22, 32, 64])])
def test_tighter_buckets_hold_any_photo_and_use_the_first_trace(monkeypatch, most, bounds):
    """A number of boxes that leads the others by far, and nearly fills its bucket, calls for a spare one."""
    monkeypatch.setattr(tightening, "_LAUNCH", 0)
    monkeypatch.setattr("jaxops.executor.plan.FOR_FEEDS", tightening.AFTER_A_STAGE)
    traces, original = [], padded_arrays.Trace
    monkeypatch.setattr(padded_arrays, "Trace", lambda *args: traces.append(args) or original(*args))
    padded, exact, fetches = sessions(crops)

    def serve(height, width, count):
        feeds = {"image:0": normal(1, height, width, 3), "boxes:0": RNG.random((count, 4), np.float32)}
        return padded.run(fetches, feeds), feeds

    serve(40, 41, most)
    feeds = serve(41, 43, 21)[1]
    programs = programs_of(padded, fetches, feeds)
    programs.compile_seconds = 1e-9
    for number in range(15):
        serve(40 + number % 3, 41 + number % 4, (7, 8, 22)[number % 3])
    programs.tightener.settle()
    lines = programs.describe()
    wanted = [f"n from 2 to {bound}, m from 2 to 64, p from 2 to 64" for bound in bounds]
    assert [line.partition(" with ")[2] for line in lines] == wanted and len(traces) == 1 + (64 in bounds)
    compilations = programs.compilations
    for sizes in (64, 9, 8), (5, 60, 13), (33, 33, bounds[-1]):
        found, feeds = serve(*sizes)
        np.testing.assert_allclose(found, exact.run(fetches, feeds), 1e-4, 1e-4)
    assert programs.compilations == compilations


def test_threads_share_buckets():
    padded, _, fetches = sessions(lambda: tf.nn.softmax(placeholder("x", None, 4), 0))
    failures = []

    def client(seed):
        for size in np.random.default_rng(seed).integers(1, 60, 40):
            (got,) = padded.run(fetches, {"x:0": np.zeros((size, 4), np.float32)})
            if got.shape != (size, 4) or not np.allclose(got, 1 / size):
                failures.append(size)
        failures.append(None)

    threads = [threading.Thread(target=client, args=[seed]) for seed in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert failures == [None] * 4


def test_no_request_waits_after_compiling_ahead():
    padded, exact, fetches = sessions(attention)
    padded.compile_ahead(fetches, {"x:0": "b, t, 4", "mask:0": "b, t"}, {"b": (1, 3), "t": (2, 9)})
    programs = programs_of(padded, fetches, ["x:0", "mask:0"])
    before = programs.compilations
    for shape in ((1, 2), (3, 9), (2, 4), (1, 7)):
        feeds = {"x:0": normal(*shape, 4), "mask:0": normal(*shape)}
        np.testing.assert_allclose(padded.run(fetches, feeds)[0], exact.run(fetches, feeds)[0], 1e-4, 1e-5)
    assert programs.compilations == before == 4


@pytest.mark.parametrize(
    ("shape", "sizes", "message"),
    [
        ("b, 4", {}, "neither a number nor in sizes"),
        ("b, 5", {"b": (1, 4)}, "expected shape"),
        ("b, 4", {"b": (4, 1)}, "least, most"),
        ((3, 4), {}, "as text"),
    ],
)
def test_compiling_ahead_says_what_is_wrong(shape, sizes, message):
    padded, _, fetches = sessions(training_step)
    with pytest.raises(errors.InvalidArgumentError, match=message):
        padded.compile_ahead(fetches, {"x:0": shape}, sizes)


def test_a_signature_compiles_ahead_and_explains(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: {"y": tf.nn.softmax(x, 0)}, [tf.TensorSpec([None, 2], name="x")])
    tf.saved_model.save(module, str(tmp_path), module.f)
    signature = jaxops.load(tmp_path).signatures["serving_default"]
    signature.compile_ahead({"x": "rows, 2"}, {"rows": (2, 6)})
    np.testing.assert_allclose(signature(x=np.zeros((5, 2), np.float32))["y"], np.full((5, 2), 0.2))
    assert "compilations: 1" in signature.explain() and "n from 2 to 6" in signature.explain()


def test_a_batch_that_does_not_divide_over_a_mesh_is_padded():
    text = agree(training_step, [{"x:0": normal(n, 4)} for n in (11, 16, 9)], mesh="data")
    assert "n from 2 to 16" in text and "compilations: 1" in text


def test_bucketed_gives_the_exact_values_and_gradients():
    traces = []

    def loss(params, x, scale):
        traces.append(x.shape)
        return jnp.mean(jax.nn.softmax(x @ params["w"], 0) ** 2) * scale, x[::-1]

    exact = jax.value_and_grad(loss, has_aux=True)
    step, params = jaxops.bucketed(exact), {"w": normal(4, 3)}
    requests = [normal(n, 4) for n in (5, 3, 7, 8, 2)]
    found = [step(params, x, scale=2.0) for x in requests]
    assert len(traces) == 2 and all(isinstance(x, jax.Array) for x in jax.tree.leaves(found))
    found.append(jax.jit(step)(params, requests[0], 2.0))
    found.append(jax.jit(lambda: step(params, requests[1], scale=2.0))())
    for got, x in zip(found, requests + requests):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), got, exact(params, x, 2.0))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * 2 if x.shape[0] == 6 else x, "asks whether the sizes n and 6 are equal"),
        (lambda x: x * 2 if x.shape != (6,) else x, "asks whether the sizes"),
        (lambda x: x * 2 if x.shape[0] > 4 else x, "comparison"),
        (lambda x: x / len(x), "polymorphic|Symbolic|symbolic|integer"),
    ],
)
def test_code_that_needs_exact_sizes_gets_them_with_one_warning(function, reason):
    padded = jaxops.bucketed(function)
    with pytest.warns(UserWarning, match=reason) as caught:
        for x in map(normal, (3, 5, 6, 7)):
            np.testing.assert_allclose(padded(x), function(x), 1e-6)
    assert len(caught) == 1


@pytest.mark.parametrize("mesh", [None, "data"])
def test_a_trainer_pads_its_whole_step(mesh):
    def build():
        ids = placeholder("ids", None, None, dtype=tf.int32)
        embedded = tf.gather(tf1.get_variable("table", initializer=normal(9, 4)), ids)
        return tf.nn.dropout(
            tf.scan(lambda h, x: tf.tanh(h + x), tf.transpose(embedded, [1, 0, 2])), 0.2, seed=1
        )

    def loss(outputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(outputs[0].mean(0), labels).mean()

    session, _, fetches = sessions(build)
    function = jaxops.convert(session, inputs=["ids:0"], outputs=fetches)
    shapes = [(16, 5), (16, 7), (16, 3), (11, 6), (16, 8), (5, 4)]
    batches = [(RNG.integers(9, size=shape), RNG.integers(4, size=shape[0])) for shape in shapes]
    padded, exact = (
        jaxops.train.Trainer(function, loss, optax.adam(0.1), **options)
        for options in ({"mesh": mesh}, {"buckets": False})
    )
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(*(each.fit(batches, progress=False) for each in (padded, exact)), 1e-4)
    np.testing.assert_allclose(padded.state.params["table"], exact.state.params["table"], 1e-3, 1e-4)
    assert (padded._train.programs.compilations, exact._train.programs.compilations) == (3, 6)
    with pytest.raises((TypeError, ValueError)):
        padded.step((batches[0][0], batches[3][1]))
