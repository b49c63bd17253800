"""A dataset's function gives the same on many elements at once, and is compiled only a few times."""

import contextlib

import jax
import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import errors
from jaxops.executor.datasets import stages
from jaxops.kernels.data.functions import Pacer
from jaxops.kernels.image import host_resizing

from oracle import assert_same, built, floats
from pipelines import fetched, flat

D = tf.data.Dataset


def example(n):
    numbers = tf.train.Feature(int64_list={"value": range(n % 3)})
    features = {"n": tf.train.Feature(float_list={"value": [n, -n]}), "s": numbers}
    return tf.train.Example(features={"feature": features if n % 7 else {}}).SerializeToString()


def parse(record):
    found = tf.io.parse_single_example(
        record, {"n": tf.io.FixedLenFeature([2], tf.float32, [9, 9]), "s": tf.io.VarLenFeature(tf.int64)}
    )
    ragged = tf.io.parse_single_example(record, {"s": tf.io.RaggedFeature(tf.int64)})["s"]
    return found["n"][::-1] / 2, found["s"], ragged


def split(line):
    number, word = tf.io.decode_csv(line, [0, ""])
    return (
        tf.stack([number, 1], -1),
        tf.strings.join([word, [["x"], ["y"]]]),
        tf.strings.to_hash_bucket_fast(word, 9),
    )


FUNCTIONS = {
    "parse": (lambda: D.from_tensor_slices([example(n) for n in range(60)]), parse),
    "text": (lambda: D.from_tensor_slices([f"{n},w{n}" for n in range(60)]), split),
    "broadcast": (
        lambda: D.from_tensor_slices((floats(60), floats(60, 3))),
        lambda a, b: a * b + [[1.0], [2]],
    ),
    "move": (
        lambda: D.from_tensor_slices(floats(60, 2, 3)),
        lambda x: (*tf.unstack(x), tf.transpose(x)[1:, 0], tf.reshape(x, [-1, 2]), tf.shape(x), 5),
    ),
    "compiled": (
        lambda: D.from_tensor_slices(floats(700, 3)),
        lambda x: (tf.nn.softmax(x), tf.cond(x[0] > 0, lambda: x, lambda: -x)),
    ),
    "uneven": (lambda: D.range(300), lambda n: tf.reduce_sum(tf.range(n % 5) * 2, keepdims=True)),
    "words": (
        lambda: D.from_tensor_slices([" ".join(f"W{n}{k}" for k in range(n % 7)) for n in range(300)]),
        lambda line: (
            words := tf.strings.split(tf.strings.lower(line)),
            tf.concat([[1], tf.strings.to_hash_bucket_fast(words, 99)[:4], [tf.size(words, tf.int64)]], -1),
            tf.reduce_max(tf.strings.length(words), 0),
            tf.compat.v1.string_split([line], "W1"),
        ),
    ),
    "branches": (
        lambda: D.range(100).map(lambda n: tf.range(n % 5)),
        lambda x: tf.switch_case(tf.size(x) % 4, [lambda: x[::-1], lambda: tf.sort(-x), lambda: x[:0]]),
    ),
    "failing": (
        lambda: D.range(700),
        lambda n: tf.nn.relu(tf.gather([1.0, -2], n % 2 + 2 * (n % 300 // 299))),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_many_elements_at_once(name):
    source, function = FUNCTIONS[name]

    def build():
        return source().map(function).map(lambda *parts: tuple(flat(parts))).ignore_errors()

    for got, want in zip(fetched(build)[1], build().as_numpy_iterator(), strict=True):
        for ours, theirs in zip(got if isinstance(got, tuple) else [got], want, strict=True):
            assert_same(ours, theirs)


def test_an_error_keeps_its_place():
    elements = iter(fetched(lambda: D.range(99).map(lambda n: 1 // (n - 40)))[1])
    assert len([next(elements) for _ in range(40)]) == 40
    with pytest.raises(errors.InvalidArgumentError, match="floordiv"):
        next(elements)


def photo(n):
    pixels = tf.reshape(tf.range((90 + n) * 100 * 3) * 7919 % 251, [90 + n, 100, 3])
    image = tf.image.resize(tf.image.random_crop(tf.cast(pixels, tf.uint8), [85 + n, 90, 3], 1), [75, 77])
    return tf.image.random_brightness(tf.image.random_flip_left_right(image, 2), 0.3, 3) / 255


def uniform(shape, seed):
    return tf.random.uniform(shape, seed=seed)


DRAWING = {
    "photo": photo,
    "branch": lambda n: tf.cond(uniform([], 1) < 0.4, lambda: uniform([2], 2), lambda: tf.ones([2])),
    "sizes": lambda n: tf.reduce_max(uniform([n % 3 + 1], 1)),
}


@pytest.mark.parametrize("calls", [None, 3])
@pytest.mark.parametrize("name", DRAWING)
def test_each_element_keeps_its_draws(name, calls, monkeypatch):
    monkeypatch.setattr(Pacer, "wants_threads", lambda _: True)

    def build(calls):
        return D.range(50, output_type=tf.int32).map(DRAWING[name], calls).batch(20)

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        batch = tf.compat.v1.data.make_one_shot_iterator(build(None)).get_next()
        want = [session.run(batch) for _ in range(3)]
    found = list(fetched(lambda: build(calls))[1])
    np.testing.assert_array_equal(np.concatenate(found), np.concatenate(want))


MEANS = np.float32([123.7, 116.3, 103.5])
AFTER_A_RESIZE = {
    "products and sums": lambda x, n: (x * 0.3 + 0.7 + 0.1) * tf.cast(n, tf.float32) - MEANS,
    "quotients": lambda x, n: tf.clip_by_value((x / 41 - 1) / MEANS / tf.cast(n + 3, tf.float32), 0, 0.02),
    "a flip and a cast": lambda x, n: tf.cast(tf.cond(n % 3 > 0, lambda: x[:, ::-1], lambda: x), tf.uint8),
    "two resizes": lambda x, n: x - tf.image.resize(tf.fill([9 + n, 9, 3], 3.0), [75, 77]) / 7,
    "two readers": lambda x, _: (x, tf.reverse(x, [0]) * x),
}


@pytest.mark.parametrize("name", AFTER_A_RESIZE)
def test_a_resize_is_compiled_with_what_follows_and_rounds_the_same(name, monkeypatch):
    def resized(n):
        shape = [tf.where(n % 4 > 0, 65 + n, 400), 100 + n, 3]
        pixels = tf.reshape(tf.range(tf.reduce_prod(shape)) * 7919 % 251, shape)
        image = tf.image.resize(tf.cast(pixels, tf.uint8), [75, 77]) + tf.floor(uniform([], 1))
        return AFTER_A_RESIZE[name](image, n)

    def build():
        return D.range(8, output_type=tf.int32).map(resized).batch(8)

    want = np.stack([resized(n) for n in tf.range(8)], -4)  # eagerly, since TensorFlow's graphs regroup sums
    with monkeypatch.context() as patched:
        patched.setattr(host_resizing, "bilinear", None)
        np.testing.assert_array_equal(*fetched(build)[1], want)
    monkeypatch.setattr(stages, "starts_a_chain", lambda _: False)
    np.testing.assert_array_equal(*fetched(build)[1], want)


def test_a_branch_after_a_resize_may_change_the_shape():
    def resized(n):
        image = tf.image.resize(tf.fill([9 + n, 9, 3], 3.0), [75, 77])
        return tf.size(
            tf.cond(uniform([], 1) < tf.cast(n % 2, tf.float32), lambda: image, lambda: tf.ones(2))
        )

    (sizes,) = fetched(lambda: D.range(4).map(resized).batch(4))[1]
    assert sizes.tolist() == [2, 75 * 77 * 3] * 2


def test_a_run_that_fails_is_drawn_again_as_if_one_by_one(monkeypatch):
    """Whether an element that fails has drawn is left to chance in TensorFlow."""
    monkeypatch.setattr(Pacer, "wants_threads", lambda _: True)

    def found(calls):
        def failing(n):
            return tf.gather([1.0], n % 20 // 19) * uniform([], 1)

        return list(fetched(lambda: D.range(90).map(failing, calls).ignore_errors())[1])

    assert found(3) == found(None)


def test_an_iterator_that_read_ahead_takes_no_draws_from_the_next():
    def build():
        dataset = D.range(10**9).map(lambda _: uniform([], 1), 2).batch(50).prefetch(2)
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
        return iterator.initializer, iterator.get_next()

    graph, (start, batch) = built(build)
    with jaxops.Session(graph) as session:
        firsts = [[session.run(start), session.run(batch)][1].tolist() for _ in range(8)]
    assert firsts == firsts[:1] * 8


@pytest.mark.parametrize("keep", [lambda batches: batches, lambda batches: batches.cache()])
def test_a_fetched_batch_is_the_callers_own(keep):
    def build():
        batch = tf.compat.v1.data.make_one_shot_iterator(keep(D.range(4).batch(4)).repeat()).get_next()
        return [batch, batch, tf.identity(batch), batch[1:]]

    graph, fetches = built(build)
    with jaxops.Session(graph) as session:
        for count in (1, 1, 2, 3, 4, 1):
            for array in session.run(fetches[:count]):
                assert array.tolist() in ([0, 1, 2, 3], [1, 2, 3])
                array += 10


@contextlib.contextmanager
def compilations():
    found = []

    def note(event, *_, **__):
        found.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield found
    jax.monitoring.unregister_event_duration_listener(note)


def test_shapes_do_not_cost_a_compilation_each():
    def augment(n):
        image = tf.cast(tf.fill([40 + n, 50, 3], n), tf.float32) / 255
        return tf.nn.softmax(tf.image.random_crop(tf.image.random_flip_left_right(image), [8, 8, 3]))

    with compilations() as found:
        assert np.shape(list(fetched(lambda: D.range(40).map(augment))[1])) == (40, 8, 8, 3)
    assert 0 < len(found) < 8
