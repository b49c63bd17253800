import numpy as np
import tensorflow as tf

from oracle import floats, ints, row, table

x, tied = floats(2, 5), floats(2, 6).round()

test_ranking = table(
    row("TopKV2", input=tied, k=3).grad(),
    row("TopKV2", input=ints(5, dtype=np.uint8), k=2, index_type=np.int64),
    row("TopKV2", input=x, k=6).fails(),
    row("TopK", input=x, k=2).like(lambda x: tf.math.top_k(x, 2)),
    row("ApproxTopK", input=x, k=2),
    row("InTopK", predictions=tied, targets=[1, 9], k=2),
    row("InTopKV2", predictions=np.float32([[1, 1, 0], [np.nan, 1, 0]]), targets=[1, 1], k=1),
    row("NthElement", input=tied, n=2, reverse=True).grad(),
    row("NthElement", input=x, n=5).fails(),
    row("IsotonicRegression", input=x).grad(),
)
