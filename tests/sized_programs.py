"""Programs whose sizes depend on data, as users write them."""

import numpy as np
import tensorflow as tf

W = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
KEPT = [np.int32(each) for each in ([1, 0, 2, 1, 0, 3], [0] * 6, [2, 1, 1, 3, 1, 2], [0, 0, 0, 0, 2, 0])]
PROGRAMS = {}


def program(function=None, **options):
    """Each takes floats of shape [6, 3], and six counts from 0 to 3 that also serve as a mask."""
    if function is None:
        return lambda function: program(function, **options)
    PROGRAMS[function.__name__] = function, options
    return function


@program
def masked_rows(x, n):
    return tf.sin(tf.boolean_mask(x, n > 0) @ W + 1.0)


@program
def masked_log(x, n):
    """The rows that are left out would give NaN."""
    return tf.reduce_sum(x[0] * tf.math.log(tf.boolean_mask(x * x * tf.cast(n[:, None], tf.float32), n > 0)))


@program
def two_masks(x, n):
    logits, labels = tf.boolean_mask(x, n > 0), tf.boolean_mask(n - 1, n > 0)
    return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


@program
def own_gradient(x, n):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(tf.nn.relu(tf.boolean_mask(x, n > 0) * x[0]) ** 2)
    return tf.convert_to_tensor(tape.gradient(loss, x))


@program
def scatter_back(x, n):
    rows = tf.boolean_mask(x, n > 0)
    return tf.tensor_scatter_nd_update(x, tf.where(n > 0), rows - tf.reduce_sum(rows, 0))


@program
def two_uniques(x, n):
    (first, groups), (second, _) = tf.unique(n), tf.unique(tf.concat([n, [7]], 0))
    sums = tf.math.unsorted_segment_sum(x, groups, tf.size(first))
    return sums * tf.cast(tf.reduce_sum(second), tf.float32)


@program
def experts(x, n):
    parts, at = tf.dynamic_partition(x, n % 2, 2), tf.dynamic_partition(tf.range(6), n % 2, 2)
    return tf.dynamic_stitch(at, [tf.tanh(parts[0] @ W), tf.cos(parts[1])])


@program
def stitched_anywhere(x, n):
    return tf.raw_ops.ParallelDynamicStitch(indices=[tf.range(6) + tf.minimum(n[0], 2) * 2], data=[x])


@program
def suppress_then_pad(x, n):
    boxes = tf.concat([x[:, :2], x[:, :2] + 1.5], 1)
    kept = tf.gather(
        boxes, tf.image.non_max_suppression(boxes, tf.cast(n, tf.float32) + x[:, 2] / 9, 4, 0.3, 0.5)
    )
    return tf.pad(kept, [[0, 4 - tf.shape(kept)[0]], [0, 0]])


@program
def hardest(x, n):
    return tf.math.top_k(x[:, 0], tf.minimum(tf.reduce_sum(n), 6)).values


@program
def slices(x, n):
    return tf.concat([x[n[0] : n[0] + 2], x[: n[2]], x[n[3] :: 2], tf.slice(x, [1, 0], [n[5], 3])], 0)


@program(max_size=20)
def repeated(x, n):
    return (
        tf.repeat(x, n, axis=0)
        + tf.reduce_sum(tf.tile(x[:1], [n[0], 1]))
        + tf.reduce_sum(tf.fill([n[2]], 1.0))
    )


@program
def mask_of_proven_length(x, n):
    return x * tf.sequence_mask(tf.concat([n[:5], [3]], 0) - tf.abs(n) * 0, dtype=tf.float32)


@program(max_size=12)
def segments(x, n):
    ids = tf.cumsum(tf.minimum(tf.abs(n), 2))
    return tf.math.segment_mean(x, ids) * tf.reduce_sum(tf.cast(tf.math.bincount(n), tf.float32) ** 2)


@program
def sides_differ(x, n):
    return tf.cond(n[0] > 0, lambda: tf.boolean_mask(x, n > 1), lambda: x[:2] * 2)


@program
def growing_prefix(x, n):
    def step(i, rows):
        return i + 1, tf.concat([rows, tf.tanh(tf.reduce_mean(rows, 0, True) @ W)], 0)

    shapes = [tf.TensorShape([]), tf.TensorShape([None, 3])]
    return tf.while_loop(lambda i, _: (i < 5) & (i < n[0] * 2), step, [0, x[:1]], shapes)[1]


@program
def collected_in_a_loop(x, n):
    rows = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[3])
    for i in tf.range(6):
        if n[i] > 0:
            rows = rows.write(rows.size(), tf.sin(x[i]))
    return rows.stack()


@program
def mapped_over_masked_rows(x, n):
    return tf.map_fn(lambda row: row * tf.reduce_sum(row), tf.boolean_mask(x, n > 0))


@program
def gradient_of_masks_in_a_loop(x, n):
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = 0.0
        for i in tf.range(3):
            total += tf.reduce_sum(tf.sin(tf.boolean_mask(x, n > i)))
    return tf.convert_to_tensor(tape.gradient(total, x))


@program
def embedding_bag(x, n):
    return tf.nn.safe_embedding_lookup_sparse(x, tf.sparse.from_dense(tf.reshape(n, [3, 2])), combiner="mean")


@program
def sparse_structure(x, n):
    a = tf.sparse.from_dense(x * tf.cast(n[:, None] > 1, tf.float32))
    both = tf.sparse.concat(1, [a, tf.sparse.slice(tf.sparse.add(a, a), [0, 1], [6, 2])])
    return tf.scatter_nd(both.indices, both.values, [6, 5])


@program
def ragged_rows(x, n):
    rows = tf.RaggedTensor.from_tensor(x, lengths=n)
    return tf.concat(
        [tf.reduce_sum(tf.sin(rows), 1)[:, None], tf.gather(rows, [2, 0, 1, 3, 4, 5]).to_tensor()], 1
    )


@program
def ctc_cost(x, n):
    import tf_keras

    probabilities, labels = tf.nn.softmax(tf.reshape(x, [1, 6, 3])), tf.reshape(n[:3] % 2, [1, 3])
    lengths = tf.reshape(tf.clip_by_value(n[0], 1, 2), [1, 1])
    return tf_keras.backend.ctc_batch_cost(labels, probabilities, tf.constant([[6]]), lengths)


def kept(x, n):
    return tf.boolean_mask(x, n > 0)


@program
def normalised(x, n):
    rows = kept(x, n)
    return tf.math.l2_normalize(rows, 1) * tf.norm(rows + 1, axis=1, keepdims=True) + tf.math.cumprod(rows)


@program
def needs_to_know_small_sizes(x, n):
    rows = kept(x, n)
    ranks = tf.searchsorted(tf.sort(rows[:, 1]), x[0])
    squares = tf.linalg.diag_part(tf.matmul(rows, rows, transpose_b=True))
    return tf.roll(rows, 1, 0) * tf.cast(ranks, tf.float32) + squares[:, None]


@program
def fractions_of_a_size(x, n):
    rows = tf.concat([kept(x, n), x[:1]], 0)
    count = tf.shape(rows)[0]
    return rows[: tf.cast(count / 2, tf.int32)] * tf.cast(count / 4, tf.float32) + rows[count // 2]


@program
def resized_and_pooled(x, n):
    crop = x[None, : n[0] + 2, : n[2] + 1, None]
    return tf.image.resize(tf.nn.max_pool2d(crop, 2, 1, "SAME"), [4, 4])


@program
def kernel_regression(x, n):
    rows = kept(x, n)
    gram = tf.matmul(rows, rows, transpose_b=True) + tf.eye(tf.shape(rows)[0])
    return tf.linalg.cholesky_solve(tf.linalg.cholesky(gram), rows) + tf.linalg.solve(gram, rows)


@program
def hard_negatives(x, n):
    losses = tf.concat([x[0, :1], kept(x[:, 1], n)], 0)
    return tf.math.top_k(losses, tf.minimum(tf.size(losses), n[0] + 1)).values


@program
def bounds_from_other_ops(x, n):
    first, rest = tf.split(x, [n[0], -1])
    sums = tf.math.segment_sum(kept(x, n), tf.sort(tf.minimum(kept(n, n), 3)))
    groups = tf.math.segment_max(x, tf.sort(tf.unique(n).idx))
    return tf.concat([rest, first, sums, groups, tf.gather(x, tf.ragged.range(tf.minimum(n, 3)).values)], 0)


@program
def uneven_pieces_joined(x, n):
    pieces = tf.TensorArray(tf.float32, 0, dynamic_size=True, infer_shape=False, element_shape=[None, 3])
    for i in tf.range(6):
        if n[i] > 0:
            pieces = pieces.write(pieces.size(), tf.sin(x[: n[i]]))
    return pieces.concat()


@program
def uneven_pieces_split(x, n):
    """The middle piece is not read, so its gradient is an element that is unset."""
    count = tf.minimum(n[0], 3)
    pieces = tf.TensorArray(tf.float32, 3, infer_shape=False).split(x, [count, 2, 4 - count])
    return tf.concat([pieces.read(2), pieces.read(0) * 2], 0)


@program
def list_at_masked_places(x, n):
    at = tf.cast(tf.where(tf.concat([[1], n[1:]], 0) > 0)[:, 0], tf.int32)
    rows = tf.TensorArray(tf.float32, 6).unstack(tf.sin(x)).gather(at)
    return tf.TensorArray(tf.float32, 6, element_shape=[3]).scatter(at[::-1], rows).gather(at)


@program
def scanned_over_masked_rows(x, n):
    return tf.scan(lambda last, row: tf.tanh(last * row + 1), tf.concat([x[:1], kept(x, n)], 0), x[0])


@program
def cache_until_a_break(x, n):
    keys, query = x[:1], x[:1]
    for i in tf.range(1, 6):
        tf.autograph.experimental.set_loop_options(shape_invariants=[(keys, tf.TensorShape([None, 3]))])
        keys = tf.concat([keys, query * x[i]], 0)
        query = tf.reshape(tf.nn.softmax(tf.linalg.matvec(keys, query[0])), [1, -1]) @ keys
        if n[i] > 1:
            break
    return keys


@program
def conditions_joined_by_and(x, n):
    """The second loop would read past the end if it tested both."""
    h, i, j, done = x[0], tf.constant(0), tf.constant(0), tf.constant(False)
    while not done and i < 6:
        h, done, i = tf.tanh(h * x[i] + 1), n[i] > 1, i + 1
    while j < 6 and n[j] < 2:
        h, j = tf.sin(h + x[j]), j + 1
    return h


@program
def nested_loops_fill_one_list(x, n):
    found = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[])
    for i in tf.range(3):
        for j in tf.range(i + 1, tf.minimum(n[i] + 2, 4)):
            found = found.write(found.size(), tf.reduce_sum(x[i] * x[j]))
    return found.stack()
