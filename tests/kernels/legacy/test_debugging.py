"""The debugger's ops, and those that address the runtime."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.util import event_pb2
from tensorflow.python.debug.lib import debug_data, debug_events_reader

import jaxops
from jaxops import errors, raw_ops

from oracle import assert_same, built, floats, row, table, tf1

X = np.float32([[1, -2, np.nan, -0.5], [np.inf, 0, 5, -np.inf]])
WATCHED = {"input": X, "tensor_name": "layer/x:1"}

test_ops = table(
    *(row(op, **WATCHED) for op in ("Copy", "CopyHost", "DebugIdentity", "DebugIdentityV3", "DebugNanCount")),
    row("DebugIdentity", **WATCHED, gated_grpc=True),
    row("DebugIdentityV2", input=X),
    row("DebugNumericSummary", **WATCHED),
    row("DebugNumericSummary", **WATCHED, lower_bound=-1.0, upper_bound=5.0),
    row("DebugNumericSummary", input=np.int32([]), tensor_name="x:0"),
    *(row("DebugNumericSummaryV2", input=X, tensor_debug_mode=mode, tensor_id=7) for mode in (2, 3, 4, 5, 8)),
    row("DebugNumericSummaryV2", input=floats(2, 1, 1, 1, 1, 1, 3), tensor_debug_mode=5),
    row("DebugNumericSummaryV2", input=X, tensor_debug_mode=1).fails(),
    row("Fact"),
)


def test_dumps_open_in_tensorflows_debugger(tmp_path):
    where = {"device_name": "/job:localhost/replica:0/task:0/cpu:0", "debug_urls": [f"file://{tmp_path}"]}
    raw_ops.DebugIdentity(**WATCHED, **where)
    raw_ops.DebugNanCount(**WATCHED, **where)
    raw_ops.DebugNumericSummary(input=floats(2), tensor_name="healthy:0", mute_if_healthy=True, **where)
    dump = debug_data.DebugDumpDir(str(tmp_path), validate=False)
    found = {datum.watch_key: datum.get_tensor() for datum in dump.dumped_tensor_data}
    assert_same(found.pop("layer/x:1:DebugIdentity"), X)
    assert found == {"layer/x:1:DebugNanCount": [1]}
    with pytest.raises(errors.UnimplementedError, match="file://"):
        raw_ops.DebugIdentity(**WATCHED, debug_urls=["other://nowhere"])


@pytest.mark.parametrize(("most", "kept"), [(2, [1, 2]), (0, [0, 1, 2])])
def test_traces_open_in_tensorflows_debugger(tmp_path, most, kept):
    def build():
        x, urls = tf1.placeholder(tf.int32), [f"file://{tmp_path}"]
        return x, tf.raw_ops.DebugIdentityV2(input=x, op_name="x", debug_urls=urls, circular_buffer_size=most)

    graph, (x, y) = built(build)
    with jaxops.Session(graph) as session:
        assert [session.run(y, {x: value}) for value in range(3)] == [0, 1, 2]
    with debug_events_reader.DebugEventsReader(str(tmp_path)) as reader:
        traces = [
            found.debug_event.graph_execution_trace for found in reader.graph_execution_traces_iterators()[0]
        ]
    assert [tf.make_ndarray(trace.tensor_proto) for trace in traces] == kept


def test_a_graph_cannot_end_the_process():
    with pytest.raises(errors.AbortedError, match="enough"):
        raw_ops.Abort(error_msg="enough")
    with pytest.raises(errors.UnimplementedError, match="watchdog"):
        request = event_pb2.WorkerHeartbeatRequest(watchdog_config={"timeout_ms": 5})
        raw_ops.WorkerHeartbeat(request=request.SerializeToString())
    response = event_pb2.WorkerHeartbeatResponse.FromString(raw_ops.WorkerHeartbeat(request=b"").item())
    assert response.health_status == event_pb2.OK and response.hostname


def test_tpu_runtime_ops():
    from tensorflow.core.protobuf.tpu.compilation_result_pb2 import CompilationResultProto

    assert raw_ops.TPURoundRobin() == 0
    raw_ops.TPUCompileSucceededAssert(compilation_status=raw_ops.TPUCompilationResult())
    failed = CompilationResultProto(status_code=3, status_error_message="too large").SerializeToString()
    with pytest.raises(errors.InvalidArgumentError, match="too large"):
        raw_ops.TPUCompileSucceededAssert(compilation_status=failed)
    weights, state = (
        raw_ops.VarHandleOp(dtype=np.float32, shape=None, shared_name=f"reshard/{n}") for n in "ws"
    )
    raw_ops.AssignVariableOp(resource=weights, value=X)
    raw_ops.TPUReshardVariables(vars=[weights], new_format_key=[b"key"], format_state_var=state)
    assert_same(raw_ops.ReadVariableOp(resource=weights, dtype=np.float32), X)
