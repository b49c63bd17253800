import jax
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.tpu.topology import Topology

import jaxops
from jaxops import raw_ops
from jaxops.schema import messages

from oracle import assert_same, floats, row, table

X = floats(3, 4)
TILES = [floats(2, 2, seed=seed) for seed in range(4)]
LAYOUT = "sharding_specs:unsharded,y, mesh:|x=2,y=4|0,1,2,3,4,5,6,7|0,1,2,3,4,5,6,7|"


def tiles(x):
    return [tile for rows in tf.split(tf.pad(x, [[0, 1], [0, 0]]), 2) for tile in tf.split(rows, 2, 1)]


def block(tiles):
    return tf.concat([tf.concat(tiles[:2], 1), tf.concat(tiles[2:], 1)], 0)


test_rows = table(
    row("XlaSplitND", input=X, N=4, num_splits=[2, 2], paddings=[1, 0]).like(tiles).grad(),
    row("XlaConcatND", inputs=TILES, num_concats=[2, 2], paddings=[1, 0]).like(lambda xs: block(xs)[:3]),
    row("TPUPartitionedInput", inputs=TILES, partition_dim=1).like(lambda xs: tf.concat(xs, 1)),
    row("TPUPartitionedInput", inputs=TILES, partition_dim=-1).like(lambda xs: xs[0]),
    row("TPUPartitionedInputV2", inputs=TILES, partition_dims=[2, 2]).like(block),
    row("TPUPartitionedOutput", inputs=X, num_splits=2, partition_dim=1).like(lambda x: tf.split(x, 2, 1)),
    row("TPUPartitionedOutputV2", inputs=X, num_splits=2, partition_dims=[]).like(lambda x: [x, x]),
    row("Relayout", input=X, layout=LAYOUT).like(tf.identity).grad(),
    row("RelayoutGrad", input=X, forward_input=-X).like(lambda x, _: x),
    row("CopyToMesh", input=X, mesh="|x=2|").like(tf.identity),
    row("CopyToMeshGrad", input=X, forward_input=-X).like(lambda x, _: x),
    row("XlaSetDynamicDimensionSize", input=X, dim_index=1, size=2).like(lambda x, *_: x[:, :2]).grad(),
    row("KthOrderStatistic", input=X, k=2).like(lambda x: tf.sort(x)[:, -2]),
    row("MakeUnique", input=X).like(tf.identity),
    row("TopKWithUnique", input=X, k=2).like(lambda x: tf.math.top_k(x, 2)),
    row("TopKUnique", input=np.float32([[3, np.nan, 3, 1], [-np.inf, 2, 2, 2]]), k=3).like(
        lambda x: [
            tf.constant([[3, 1, -np.inf], [2, -np.inf, -np.inf]]),
            tf.constant([[2, 3, -1], [3, 0, 0]]),
        ]
    ),
)


def test_make_unique_parts_ties_and_keeps_signs():
    x = np.float32([[0, 0, -0.0, 1, 1]])
    found = np.asarray(raw_ops.MakeUnique(input=x))
    assert len(np.unique(found)) == 5 and found.all() and (np.signbit(found) == np.signbit(x)).all()


def test_relayout_places_the_result():
    assert jax.jit(lambda x: raw_ops.Relayout(input=x, layout=LAYOUT))(X).sharding.shard_shape((3, 4)) == (
        3,
        1,
    )


def test_a_variable_is_read_and_assigned_in_tiles():
    handle, layout = raw_ops.VarHandleOp(dtype=np.float32, shape=[3, 4], shared_name="tiled"), [1, 0]
    raw_ops.AssignVariableXlaConcatND(resource=handle, inputs=TILES, num_concats=[2, 2], paddings=layout)
    found = raw_ops.ReadVariableXlaSplitND(
        resource=handle, T=np.float32, N=4, num_splits=[2, 2], paddings=layout
    )
    assert_same(found, tiles(block(TILES)[:3]))


def test_set_up_ops_report_jaxs_devices():
    serialized = raw_ops.ConfigureDistributedTPU()
    topology = Topology(serialized.item())
    assert (topology.num_tasks, topology.num_tpus_per_task) == (1, jax.device_count())
    assert raw_ops.ConfigureAndInitializeGlobalTPU().tolist() == [device.id for device in jax.devices()]
    raw_ops.DTensorSetGlobalTPUArray(topology=serialized)
    with pytest.raises(jaxops.errors.InvalidArgumentError, match="has 0 devices"):
        raw_ops.DTensorSetGlobalTPUArray(topology=b"")
    assert raw_ops.TPUOrdinalSelector().tolist() == [0]
    assert raw_ops.SyncDevice() is None and raw_ops.TPUCompilationResult() == b""


@pytest.mark.parametrize(
    ("axis", "size", "message"), [(2, 1, "dim_index = 2"), (0, 4, "size = 4"), (0, -1, "size = -1")]
)
def test_a_dynamic_size_must_lie_within_the_padding(axis, size, message):
    with pytest.raises(jaxops.errors.InvalidArgumentError, match=message):
        raw_ops.XlaSetDynamicDimensionSize(input=X, dim_index=axis, size=size)


def test_feeds_check_what_they_hold_and_a_shutdown_empties_them():
    raw_ops.InfeedEnqueuePrelinearizedBuffer(input=raw_ops.Prelinearize(input=X))
    raw_ops.InfeedEnqueuePrelinearizedBuffer(input=raw_ops.PrelinearizeTuple(inputs=[-X], shapes=[[3, 4]]))
    with pytest.raises(jaxops.errors.InvalidArgumentError, match=r"expected \[2\]"):
        raw_ops.InfeedDequeue(dtype=np.float32, shape=[2])
    assert_same(raw_ops.InfeedDequeue(dtype=np.float32, shape=[3, 4]), X)
    raw_ops.ShutdownDistributedTPU()
    raw_ops.InfeedEnqueue(input=2 * X)
    assert_same(raw_ops.InfeedDequeue(dtype=np.float32, shape=[3, 4]), 2 * X)
    for scale in (1, 2, 3):
        raw_ops.OutfeedEnqueueTuple(inputs=[scale * X])
    kinds = {"dtypes": [np.float32], "shapes": [[3, 4]]}
    assert_same(*raw_ops.OutfeedDequeueTuple(**kinds), X)
    assert_same(*raw_ops.OutfeedDequeueTupleV2(device_ordinal=0, **kinds), 2 * X)
    assert_same(raw_ops.OutfeedDequeueV2(device_ordinal=0, dtype=np.float32, shape=[3, 4]), 3 * X)
    assert raw_ops.ShutdownTPUSystem()


def test_dtensor_restores_whole_tensors(tmp_path):
    saved = {"prefix": str(tmp_path / "saved"), "tensor_names": ["x"], "shape_and_slices": [""]}
    tf.raw_ops.SaveV2(**saved, tensors=[X])
    layout = {"input_shapes": [[3, 4]], "input_layouts": [LAYOUT], "dtypes": [np.float32]}
    assert_same(*raw_ops.DTensorRestoreV2(**saved, **layout), X)


def test_the_bridges_private_ops_name_the_alternative():
    attrs = {"Toutput": {"type": 1}, "shape": {"shape": {}}, "key": {"s": b"a"}}
    definition = messages.GraphDef(node=[{"name": "x", "op": "XlaRecvFromHost", "attr": attrs}])
    with pytest.raises(jaxops.errors.UnimplementedError, match="before that rewrite"):
        jaxops.Session(jaxops.load_graph(definition.SerializeToString())).run("x:0")
