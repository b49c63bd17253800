import jax
import numpy as np
import pytest
import tensorflow as tf

from jaxops import raw_ops

from oracle import assert_same, floats, ints, row, strings, table

REPEATED = {"tensor": floats(4, 2), "indices": [[3], [0], [3]], "updates": floats(3, 2)}
TIED = {"tensor": np.float32([1, 2, 3]), "indices": [[0], [0], [2]], "updates": np.float32([1, 1, 5])}
WITH_NAN = {"tensor": np.float32([np.nan, 1]), "indices": [[0], [1]], "updates": np.float32([1, np.nan])}
STRAY = {"tensor": floats(2, 2), "indices": [[0, 2], [1, 1], [-1, 0]], "updates": floats(3)}

test_tensor_scatter = table(
    *[row(f"TensorScatter{how}", **REPEATED).grad() for how in ("Update", "Add", "Sub", "Min", "Max")],
    *[row(f"TensorScatter{how}", **TIED).grad() for how in ("Min", "Max")],
    *[row(f"TensorScatter{how}", **WITH_NAN) for how in ("Min", "Max")],
    row("TensorScatterUpdate", **STRAY, bad_indices_policy="IGNORE"),
    row("TensorScatterAdd", **STRAY).fails(),
    row("TensorScatterUpdate", tensor=strings(["a", "b"]), indices=[[1], [1]], updates=strings(["c", "d"])),
    row("TensorScatterUpdate", tensor=[True, False], indices=np.int64([[1]]), updates=[True]),
    row("TensorScatterSub", tensor=np.uint32([5, 5]), indices=[[0]], updates=np.uint32([2])),
    row("TensorScatterAdd", tensor=floats(0, 2), indices=ints(0, 1), updates=floats(0, 2)),
    row("TensorScatterAdd", tensor=floats(3, 2), indices=[[0]], updates=floats(1, 3)).fails(),
)

test_scatter_nd = table(
    row("ScatterNd", indices=[[[1, 0]], [[1, 0]]], updates=floats(2, 1, 3), shape=[2, 2, 3]).grad(),
    row("ScatterNd", indices=[[0], [0]], updates=strings(["a", "b"]), shape=[2]),
    row("ScatterNd", indices=[[0], [0], [1]], updates=[True, True, False], shape=[2]),
    row("ScatterNd", indices=[[5], [0]], updates=ints(2), shape=[2], bad_indices_policy="IGNORE"),
    row("ScatterNd", indices=[[0]], updates=floats(1), shape=[0]).fails(),
    row("ScatterNdNonAliasingAdd", input=floats(3, 2), indices=[[2], [2]], updates=floats(2, 2)).grad(),
)


def on_a_copy(op):
    """TensorFlow would change the array that was fed."""
    return lambda x, i, v: getattr(tf.raw_ops, op)(x=tf.raw_ops.DeepCopy(x=x), i=i, v=v)


test_inplace = table(
    *[
        row(f"Inplace{how}", x=floats(3, 2), i=[-1, 5, 0], v=floats(3, 2, seed=1)).like(
            on_a_copy(f"Inplace{how}")
        )
        for how in ("Update", "Add", "Sub")
    ],
    row("InplaceAdd", x=floats(3, 2), i=[0], v=floats(2, 2)).fails(),
)

test_stitch = table(
    row(
        "DynamicStitch", indices=[np.int32(2), [[0, 2]], [1]], data=[floats(2), floats(1, 2, 2), floats(1, 2)]
    ).grad(),
    row("DynamicStitch", indices=[ints(0)], data=[floats(0, 3)]),
    row("DynamicStitch", indices=[[-1]], data=[floats(1)]).fails(),
    row("DynamicStitch", indices=[[0], [1]], data=[floats(1, 2), floats(1, 3)]).fails(),
    row("ParallelDynamicStitch", indices=[[1], [0]], data=[strings(["a"]), strings(["b"])]),
)


@pytest.mark.parametrize("op", [raw_ops.TensorScatterUpdate, raw_ops.TensorScatterMax])
def test_scatters_are_batched(op):
    tensors, indices, updates = floats(2, 4), np.int32([[[1], [1]], [[3], [0]]]), floats(2, 2)
    batched = jax.vmap(lambda *each: op(tensor=each[0], indices=each[1], updates=each[2]))
    wanted = [op(tensor=t, indices=i, updates=u) for t, i, u in zip(tensors, indices, updates)]
    assert_same(batched(tensors, indices, updates), np.stack(wanted))
