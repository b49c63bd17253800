import jax
import numpy as np
import tensorflow as tf

import jaxops

from oracle import agree, floats, row, table

SEED = np.int32([7, -3])
KEYED = {"key": np.uint64([12345]), "counter": np.uint64([3, 9]), "alg": 1}
ALPHA = np.float32([0.2, 1, 1.1, 40])
RATES = np.float32([0, 0.5, 9, 10, 300, np.inf])
BOUNDS = {"minvals": np.float32([-2, 0.1, 1, -9]), "maxvals": np.float32([2, 0.5, 9, -1])}
raw = tf.raw_ops

test_stateless = table(
    row("StatelessRandomGammaV2", shape=[50, 4], seed=SEED, alpha=ALPHA).grad().tol(1e-4),
    row("StatelessRandomGammaV2", shape=[4, 3], seed=SEED, alpha=ALPHA).fails(),
    row("StatelessRandomGammaV3", shape=[50, 4], alpha=np.float64(ALPHA), **KEYED),
    row("RandomGammaGrad", alpha=ALPHA, sample=ALPHA * floats(2, 4, low=0.5)),
    row("StatelessRandomPoisson", shape=[50, 6], seed=SEED, lam=RATES, dtype=np.float32),
    row(
        "StatelessRandomBinomial",
        shape=[20, 3, 5],
        seed=SEED,
        counts=[[0.0], [9], [200]],
        probs=[0, 0.02, 0.5, 0.8, 1],
    ),
    row("StatelessParameterizedTruncatedNormal", shape=[5, 4], seed=SEED, means=0.1, stddevs=[0.9], **BOUNDS)
    .grad()
    .tol(1e-4),
    row(
        "StatelessParameterizedTruncatedNormal", shape=[4], seed=SEED, means=0.0, stddevs=0.0, **BOUNDS
    ).fails(),
)


def test_seeded_ops_follow_tensorflow_call_after_call():
    def build():
        wide = {name: np.float64(bound) for name, bound in BOUNDS.items()}
        draws = [
            raw.RandomGamma(shape=[3], alpha=ALPHA, seed=1),
            raw.RandomPoissonV2(shape=[3], rate=np.int32([2, 50]), seed=1),
            raw.ParameterizedTruncatedNormal(
                shape=[4, 3], means=np.float64(0), stdevs=np.float64(1), **wide, seed=1
            ),
            raw.ParameterizedTruncatedNormal(
                shape=[7], means=0.0, stdevs=1.0, minvals=-np.inf, maxvals=-1.0, seed=1
            ),
        ]
        return [draws] * 2

    agree(build)


def test_large_parameters_keep_their_distribution_in_float32():
    @jax.jit
    def draw(seed, big):
        given = {"shape": [100_000], "seed": seed}
        return [
            jaxops.raw_ops.StatelessRandomPoisson(**given, lam=big, dtype=np.float32),
            jaxops.raw_ops.StatelessRandomGammaV2(**given, alpha=big),
            jaxops.raw_ops.StatelessRandomBinomial(**given, counts=2 * big, probs=np.float32(0.5)),
        ]

    for sample, variance in zip(draw(SEED, np.float32(4e6)), (4e6, 4e6, 2e6)):
        z = (np.float64(sample) - 4e6) / np.sqrt(variance)
        np.testing.assert_allclose([z.mean(), z.var()], [0, 1], atol=0.015)


def test_long_truncated_draws_have_the_right_distribution():
    from scipy import stats

    given = {"means": np.float32(0), "stddevs": np.float32(1), **BOUNDS}
    sample = jaxops.raw_ops.StatelessParameterizedTruncatedNormal(shape=[3000, 4], seed=SEED, **given)
    for column, *bounds in zip(np.asarray(sample).T, *BOUNDS.values()):
        assert stats.kstest(column, stats.truncnorm(*bounds).cdf).pvalue > 0.001
