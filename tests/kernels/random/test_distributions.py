import jax
import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops.kernels.random.generator import Generator

from oracle import agree, assert_same, bfloat16, floats, imported, row, table, tf1

SEED = np.int32([7, -3])
KEYED = {"key": np.uint64([12345]), "counter": np.uint64([2**32 - 2, 9]), "alg": 1}
WIDE_KEYED = {"key": np.uint64([2**63 + 5]), "counter": np.uint64([2**64 - 2, 2**32 - 1]), "alg": 3}
LOGITS = np.float32([[0, 1, -np.inf, 2], [np.nan, -50, 3, 3], [-np.inf] * 4])
raw = tf.raw_ops

test_stateless = table(
    row("StatelessRandomUniform", shape=[3, 401], seed=SEED).tol(0),
    row("StatelessRandomUniform", shape=[5], seed=np.int64([2**40, -1]), dtype=np.float64).tol(0),
    row("StatelessRandomUniform", shape=[5], seed=SEED, dtype=np.float16).tol(0),
    row("StatelessRandomUniform", shape=[2], seed=[1, 2, 3]).fails(),
    row("StatelessRandomUniform", shape=[-1], seed=SEED).fails(),
    row("StatelessRandomUniformV2", shape=[13], dtype=bfloat16, **WIDE_KEYED).tol(0),
    row("StatelessRandomUniformV2", shape=[1], **KEYED | {"alg": 2}).fails(),
    row("StatelessRandomNormal", shape=[7], seed=SEED),
    row("StatelessRandomNormalV2", shape=[7], dtype=np.float64, **KEYED),
    row("StatelessTruncatedNormal", shape=[101], seed=SEED),
    row("StatelessTruncatedNormalV2", shape=[51], dtype=np.float64, **KEYED),
    row("StatelessRandomUniformInt", shape=[9], seed=SEED, minval=-(2**31), maxval=2**31 - 5),
    row("StatelessRandomUniformInt", shape=[9], seed=SEED, minval=3, maxval=3).fails(),
    row("StatelessRandomUniformIntV2", shape=[30], minval=np.int64(-2e9), maxval=np.int64(2e9), **KEYED),
    row("StatelessRandomUniformFullInt", shape=[5], seed=SEED, dtype=np.int32),
    row("StatelessRandomUniformFullIntV2", shape=[5], **KEYED),
    row("StatelessRandomGetKeyCounter", seed=SEED),
    row("StatelessRandomGetKeyCounterAlg", seed=np.int64([1, 2**50])),
    row("StatelessRandomGetAlg"),
    row("StatelessMultinomial", logits=LOGITS, num_samples=9, seed=SEED),
    row("StatelessMultinomial", logits=floats(2, 0), num_samples=1, seed=SEED).fails(),
    row("SobolSample", dim=40, num_results=5, skip=1000),
    row("SobolSample", dim=0, num_results=5, skip=0).fails(),
)


def test_seeded_ops_follow_tensorflow_call_after_call():
    def build():
        seeds = {"seed": 2**40 + 1, "seed2": -5}
        draws = [
            raw.RandomUniform(shape=[2, 3], dtype=tf.float32, **seeds),
            raw.RandomStandardNormal(shape=[5], dtype=tf.float32, **seeds),
            raw.TruncatedNormal(shape=[9], dtype=tf.float16, seed=1),
            raw.RandomUniformInt(shape=[5], minval=np.int64(-9), maxval=np.int64(2**50), **seeds),
            raw.Multinomial(logits=LOGITS, num_samples=5, output_dtype=tf.int32, **seeds),
        ]
        return [draws] * 3

    agree(build)


def test_generator_variables_follow_tensorflow():
    def build():
        state = tf.Variable(np.int64([-300, 7, 2**45]))
        given = {"resource": state.handle, "algorithm": 1, "shape": [3]}
        draws = [
            raw.StatefulUniform(**given),
            raw.StatefulStandardNormalV2(**given),
            raw.StatefulTruncatedNormal(**given),
            raw.StatefulUniformFullInt(**given),
            raw.StatefulUniformInt(**given, minval=2, maxval=90),
            raw.StatefulRandomBinomial(**given, counts=[5.0, 90.0, 8.0], probs=0.4),
            raw.RngSkip(resource=state.handle, algorithm=1, delta=2**30),
            raw.RngReadAndSkip(resource=state.handle, alg=1, delta=np.uint64(3)),
            raw.StatefulUniform(**given | {"algorithm": 7}),
        ]
        return [draws[0], state.initializer, *draws, state.read_value()]

    agree(build)


def test_a_traced_seed_keeps_all_its_bits_with_x64_off():
    def draw(ops, seed):
        key, counter = ops.StatelessRandomGetKeyCounter(seed=seed)
        return ops.StatelessRandomUniformV2(shape=[6], key=key, counter=counter, alg=3)

    seeds = np.stack([SEED, SEED + 1])
    got = jax.jit(jax.vmap(lambda seed: draw(jaxops.raw_ops, seed)))(seeds)
    assert_same(got, np.stack([draw(raw, seed) for seed in seeds]), 0)


def test_a_generator_does_not_repeat_when_its_counter_passes_32_bits():
    with tf.Graph().as_default() as graph:
        state = tf.Variable(np.int64([5, 0, 0]))
        skip = raw.RngSkip(resource=state.handle, algorithm=1, delta=2**24 - 4)
        with tf.control_dependencies([skip]):
            draw = raw.StatefulUniform(resource=state.handle, algorithm=1, shape=[4])
    with jaxops.Session(imported(graph)) as session:
        session.run(state.initializer.name)
        f = jaxops.convert(session, inputs=[], outputs=[draw.name])
        exact = session.run(draw.name)
    (first,), after = jax.jit(f)(f.state)
    (second,), _ = jax.jit(f)(after)
    assert_same(first, exact, 0)
    assert not np.array_equal(first, second)


def test_unseeded_ops_differ_unless_the_user_seeds_them():
    with tf.Graph().as_default() as graph:
        draws = [raw.RandomUniform(shape=[4], dtype=tf.float32).name for _ in range(2)]
        draws.append(raw.NonDeterministicInts(shape=[4]).name)

    def two_calls(**seed):
        with jaxops.Session(imported(graph), **seed) as session:
            return [tuple(draw.tolist()) for _ in range(2) for draw in session.run(draws)]

    seeded = two_calls(seed=1)
    assert seeded == two_calls(seed=1)
    assert len({*seeded, *two_calls(seed=2), *two_calls(), *two_calls()}) == 24


@pytest.mark.parametrize(("method", "dtype"), [("float32", tf.float32), ("float64", tf.float64)])
def test_the_host_generator_reads_the_same_stream(method, dtype):
    with tf.Graph().as_default(), tf1.Session() as session:
        want = session.run(raw.RandomUniform(shape=[1100], dtype=dtype, seed=3, seed2=-4))
    generator = Generator(3, -4)
    assert [getattr(generator, method)() for _ in want] == want.tolist()
    generator.position = 0
    assert getattr(generator, method)() == want[0]


def test_the_host_generator_draws_integers_as_tensorflow_does():
    with tf.Graph().as_default(), tf1.Session() as session:
        given = {"true_classes": np.int64([[0]]), "num_true": 1, "num_sampled": 9, "unique": False, "seed": 3}
        wide = session.run(raw.UniformCandidateSampler(range_max=1000, **given)[0])
        narrow = session.run(raw.LearnedUnigramCandidateSampler(range_max=1000, **given)[0])
    first, second = Generator(3, 0), Generator(3, 0)
    assert [first.uint64() % 1000 for _ in wide] == wide.tolist()
    assert [second.below(1000) for _ in narrow] == narrow.tolist()
