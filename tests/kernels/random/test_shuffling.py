import numpy as np
import tensorflow as tf

from oracle import agree, floats, row, strings, table

KEYED = {"key": np.uint64([12345]), "counter": np.uint64([3, 9]), "alg": 1}

test_stateless = table(
    row("StatelessShuffle", value=np.arange(500, dtype=np.int32), **KEYED),
    row("StatelessShuffle", value=strings(["a", "b", "c", "d"]), **KEYED),
    row("StatelessShuffle", value=floats(), **KEYED),
    row(
        "RandomIndexShuffle",
        index=[0, 5, 70_000],
        seed=[1, -2, 3],
        max_index=[900, 65_536, 2**31 - 1],
        rounds=8,
    ),
    row(
        "RandomIndexShuffle",
        index=np.int64(2**40),
        seed=np.int64([[1, 2, 3], [2**40, 5, 6]]),
        max_index=np.int64(2**63 - 1),
        rounds=40,
    ),
    row("RandomIndexShuffle", index=5, seed=[1, 2, 3], max_index=4).fails(),
)


def test_a_seeded_shuffle_follows_tensorflow_call_after_call():
    agree(
        lambda: (
            [[tf.raw_ops.RandomShuffle(value=value, seed=4) for value in (floats(6, 2), list("abcde"))]] * 3
        )
    )
