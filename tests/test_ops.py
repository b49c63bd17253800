import inspect
import pydoc

import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops import ops
from jaxops.errors import InvalidArgumentError
from jaxops.schema import dtypes, opdefs
from jaxops.schema.signatures import python_name

from oracle import assert_same, floats, tf1

A, B = floats(2, 3), floats(2, 4)


@pytest.fixture
def scope():
    return jaxops.Scope.new_root_scope()


def example(attr, function):
    """A value that the attribute allows."""
    count = max(attr._proto.minimum, 1)
    kind = attr.type.removeprefix("list(").removesuffix(")")
    values = {
        "int": count,
        "type": dtypes.float32,
        "shape": None,
        "func": function,
        "bool": True,
        "string": "s",
    }
    item = attr.allowed[0] if attr.allowed else values.get(kind, 1.0)
    return [item] * count if kind != attr.type else item


@pytest.mark.filterwarnings("ignore:the op .* is deprecated")
def test_every_op_builds_through_its_builder(scope):
    function = ops.function(lambda: None, [])
    for name in opdefs.names():
        spec, builder = opdefs.get(name), getattr(ops, name).new()
        attrs = {
            key: example(attr, function) if attr.required else attr.default
            for key, attr in spec.attrs.items()
        }
        for key in attrs.keys() - spec.inferred_attrs:
            assert getattr(builder, python_name(key))(attrs[key]) is builder
        inputs = []
        for port in spec.inputs:
            make = ops.variable_v2 if port.is_ref else ops.placeholder
            items = [make(scope, dtype=dtype, shape=None).output() for dtype in port.dtypes(attrs)]
            inputs.append(items if port.is_list else items[0])
        instance = builder.build_instance(*inputs, scope)
        assert type(instance) is getattr(ops, f"{name}Inst") and instance.op.op_type == name
        assert [getattr(instance, python_name(port.name))() for port in spec.inputs] == inputs
        outputs = [getattr(instance, python_name(port.name))() for port in spec.outputs]
        assert [x.dtype for x in tf.nest.flatten(outputs)] == list(spec.output_dtypes(attrs))
        assert instance.op._attrs.keys() == spec.decode_attrs(instance.op.node_def.attr).keys()


def test_builder_function_and_instance_agree(scope):
    first = ops.no_op(scope)
    built = ops.MatMul().transpose_a(True).add_control_input(first).build(A, B, scope)
    instance = ops.MatMul.new().transpose_a(True).build_instance(a=ops.constant(A, scope), b=B)
    short = ops.mat_mul(A, B, scope, transpose_a=True)
    assert (built.control_inputs, first.control_outputs) == ([first], [built])
    for got in jaxops.Session(scope.graph).run([built, instance.product(), short]):
        assert_same(got, A.T @ B)


def test_python_values_take_the_type_that_the_op_needs(scope):
    wide = ops.constant([1, 2], scope, "float64")
    assert ops.add_n([1, wide[0], 2.5]).inputs[0].dtype == np.float64
    assert [x.dtype for x in ops.split_v(wide, [1, 1], 0, num_split=2).inputs] == [
        "float64",
        "int64",
        "int32",
    ]
    array = np.int8([1, 2])
    quantized = ops.constant(array, scope, "qint8")
    array[0] = 9
    assert quantized.node_def.attr["value"].tensor.dtype == tf.qint8.as_datatype_enum
    assert quantized.tensor_attribute("value").tolist() == quantized._attrs["value"].tolist() == [1, 2]


def test_spellings():
    assert ops.conv2_d is ops.conv2d and ops.top_kv2 is ops.top_k_v2 and ops.max_pool3_d is ops.max_pool3d
    assert ops.where_ is ops.where and ops.const_ is ops.const
    assert [f.__name__ for f in (ops.while_, ops.assert_, ops.mod_)] == ["while_", "assert_", "mod_"]
    assert all(hasattr(ops, name) for name in dir(ops)[::37])
    for old, new in [("Multiply", ops.Mul), ("SubtractDeprecated", ops.Sub), ("multiply", ops.mul)]:
        with pytest.warns(DeprecationWarning):
            assert getattr(ops, old) is new


def test_help():
    assert str(inspect.signature(ops.cast)) == "(x, scope=None, *, DstT, Truncate=False)"
    page = pydoc.plain(pydoc.render_doc(ops.MatMul))
    assert "build(self, /, a, b, scope=None)" in page and "transpose_a: bool (default False)" in page


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda s: ops.MatMull, AttributeError, "did you mean 'MatMul'"),
        (lambda s: ops.MatMul().transpos_a, AttributeError, "did you mean 'transpose_a'"),
        (lambda s: ops.mat_mul(A, B, s, transpos_a=True), TypeError, "did you mean 'transpose_a'"),
        (lambda s: ops.mat_mul(A, s), TypeError, r"takes \(a, b, scope"),
        (lambda s: ops.neg(1.0), TypeError, "pass a scope"),
        (lambda s: ops.Cast().build(1.0, s), InvalidArgumentError, "'DstT' .* is missing"),
        (lambda s: ops.MatMul().transpose_a(1).build(A, B, s), InvalidArgumentError, "'transpose_a'"),
        (lambda s: ops.add(np.int32(1), 1.5, s), InvalidArgumentError, "'y': expected int32"),
        (lambda s: ops.constant([[1], [2, 3]], s), InvalidArgumentError, "inhomogeneous"),
        (lambda s: ops.assign(1, 2, s), InvalidArgumentError, "reference variable"),
        (lambda s: ops.neg(ops.constant(1, s.new_root_scope()), s), InvalidArgumentError, "another graph"),
        (lambda s: s.with_op_name("a b"), InvalidArgumentError, "not a node name"),
        (lambda s: s.with_device("fast"), InvalidArgumentError, "not a device"),
    ],
)
def test_mistakes_are_named_and_add_nothing(scope, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(scope)
    assert not scope.graph.operations
    assert ops.add(1, 2, scope).name == "Add"


def test_scopes_name_and_place_nodes(scope):
    x = ops.constant(1, scope)
    layer, again = scope.new_sub_scope("layer"), scope.new_sub_scope("layer")
    scopes = [
        scope,
        scope,
        layer,
        again,
        layer.new_sub_scope("in").with_op_name("sum"),
        scope.with_op_name("Add"),
    ]
    names = ["Add", "Add_1", "layer/Add", "layer_1/Add", "layer/in/sum", "Add_2"]
    assert [ops.add(x, x, inner).name for inner in scopes] == names
    placed = ops.neg(x, layer.with_device("/job:a/device:CPU:0").with_control_dependencies([x]))
    assert (placed.device, placed.control_inputs) == ("/job:a/device:CPU:0", [x])
    assert (ops.neg(x, layer).device, layer.graph) == ("", scope.graph)
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(
            tf1.GraphDef.FromString(scope.graph.as_graph_def().SerializeToString())
        )
    assert graph.get_operation_by_name(f"import/{placed.name}").device == placed.device
