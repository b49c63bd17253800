import numpy as np
import pytest
from tensorflow.python.framework import op_def_registry

from jaxops import OpDef
from jaxops.errors import InvalidArgumentError
from jaxops.schema import opdefs


def test_a_builder_reproduces_one_of_tensorflows_definitions():
    theirs = OpDef.parse_from(op_def_registry.get("AddN"))
    builder = OpDef.new_builder().set_name("AddN").set_is_aggregate(True).set_is_commutative(True)
    builder.add_input_arg_builder().set_name("inputs").set_type_attr("T").set_number_attr("N")
    builder.add_output_arg(OpDef.ArgDef.Builder().set_name("sum").set_type_attr("T"))
    builder.add_all_attr(theirs.get_attr_list()[1:])
    builder.add_attr_builder(0).set_name("N").set_type("int").set_has_minimum(True).set_minimum(1)
    assert builder.build() == theirs and hash(builder.build()) == hash(theirs)
    assert OpDef.parse_from(str(theirs)) == OpDef.parse_from(theirs.to_bytes()) == theirs


def test_editing():
    builder = OpDef.Builder().set_name_bytes(b"Op").set_summary("Sums.").add_all_control_output(["a", "c"])
    builder.add_control_output(1, "b").set_control_output(2, "d").remove_control_output(0)
    builder.get_deprecation_builder().set_version(3)
    builder.merge_deprecation({"explanation": "Gone."}).add_input_arg({"name": "x"})
    builder.get_input_arg_builder(0).set_type(np.int64)
    attr = builder.add_attr_builder().set_name("T").set_type("type")
    attr.set_allowed_values([np.float32, np.int32]).set_default_value(np.int32)
    built, twin = builder.build(), builder.clone()
    assert builder.clear_deprecation().clear_field("summary").clear_attr().get_attr_count() == 0
    assert (builder.has_deprecation(), builder.get_summary(), twin.build()) == (False, "", built)
    assert (built.name, built.get_control_output_list(), built.get_input_arg(0).type) == (
        "Op",
        ["b", "d"],
        "int64",
    )
    assert (built.deprecation.version, built.get_deprecation().get_explanation()) == (3, "Gone.")
    assert built.to_builder().merge_from(built).get_input_arg_count() == 2
    assert len(twin.merge_unknown_fields(b"\xf8\x07\x01").get_unknown_fields()) == 1
    assert twin.set_unknown_fields(b"").build() == built and twin.clear().build_partial() == OpDef()
    with pytest.raises(IndexError):
        builder.remove_attr(0)
    with pytest.raises(AttributeError, match="did you mean 'set_is_stateful'"):
        builder.set_stateful(True)


def test_all_of_tensorflows_definitions_are_valid():
    for name in opdefs.names():
        assert OpDef.Builder().merge_from(opdefs.get(name).proto).build().name == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('input_arg { name: "x" }', "exactly one of"),
        ('input_arg { name: "x" type_attr: "T" }', "undeclared attribute 'T'"),
        ('input_arg { name: "x" type: DT_FLOAT } attr { name: "x" type: "int" }', "used twice"),
        ('input_arg { name: "x" type: DT_FLOAT number_attr: "N" } attr { name: "N" type: "int" }', "minimum"),
        ('attr { name: "a" type: "integer" }', "unknown type"),
        ('attr { name: "a" type: "int" default_value { f: 1 } }', "bad default"),
        ('attr { name: "a" type: "int" default_value { i: 0 } has_minimum: true minimum: 1 }', "bad default"),
        ('attr { name: "a" type: "type" allowed_values { list { s: "x" } } }', "bad allowed values"),
    ],
)
def test_build_validates(text, message):
    builder = OpDef.Builder().set_name("Op").merge_from(text)
    assert builder.build_partial().name == "Op"
    with pytest.raises(InvalidArgumentError, match=message):
        builder.build()
