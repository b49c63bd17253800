import numpy as np
import pytest
import tensorflow as tf

from oracle import agree, row, table

TRUE = {"true_classes": np.int64([[1, 3], [3, 0]]), "num_true": 2}
WEIGHTS = [9.0, 1, 4, 4, 0, 2, 30, 1, 7, 3, 5]
raw = tf.raw_ops


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("UniformCandidateSampler", {"unique": True, "range_max": 7}),
        ("LogUniformCandidateSampler", {"unique": True, "range_max": 6}),
        ("LogUniformCandidateSampler", {"unique": False, "range_max": 50_000}),
        ("LearnedUnigramCandidateSampler", {"unique": True, "range_max": 9}),
        ("ThreadUnsafeUnigramCandidateSampler", {"unique": False, "range_max": 9}),
        (
            "FixedUnigramCandidateSampler",
            {"unique": True, "range_max": 12, "unigrams": WEIGHTS, "distortion": 0.75, "num_reserved_ids": 1},
        ),
        ("UniformCandidateSampler", {"unique": True, "range_max": 5}),
        ("UniformCandidateSampler", {"unique": False, "range_max": 3}),
    ],
)
def test_samplers_follow_tensorflow_call_after_call(op, attrs):
    agree(lambda: [list(getattr(raw, op)(**TRUE, num_sampled=6, seed=2, **attrs))] * 3)


def test_weights_from_a_sharded_file(tmp_path):
    path = tmp_path / "vocabulary.csv"
    path.write_bytes(b"".join(b"a,word,%g\r\n" % weight for weight in WEIGHTS))
    attrs = {"vocab_file": str(path), "num_shards": 2, "shard": 1, "num_reserved_ids": 3, "range_max": 7}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        (result,) = agree(
            lambda: [
                list(raw.FixedUnigramCandidateSampler(**TRUE, num_sampled=9, unique=False, seed=2, **attrs))
            ]
        )
    assert len(result[0]) == 9


test_deterministic = table(
    row("AllCandidateSampler", **TRUE, num_sampled=4, unique=True),
    row("ComputeAccidentalHits", **TRUE, sampled_candidates=np.int64([3, 2, 3, 1])),
    row("ComputeAccidentalHits", **TRUE, sampled_candidates=np.int64([])),
)
