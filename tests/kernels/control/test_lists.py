import numpy as np
import pytest
import tensorflow as tf

import jaxops

from oracle import agree, agree_traced, built, floats, tf1

raw = tf.raw_ops
FLOAT = {"element_dtype": tf.float32}


def stack(items, shape=-1):
    return raw.TensorListStack(input_handle=items, element_shape=shape, **FLOAT)


def list_ops(x, at):
    items = raw.TensorListFromTensor(tensor=x, element_shape=[-1])
    empty = raw.EmptyTensorList(element_shape=-1, max_num_elements=2, **FLOAT)
    pushed = raw.TensorListPushBack(input_handle=empty, tensor=x[1])
    reserved = raw.TensorListReserve(element_shape=[2], num_elements=3, **FLOAT)
    pieces = raw.TensorListSplit(tensor=x, element_shape=[-1, 2], lengths=[1, 0, 2])
    rest, last = raw.TensorListPopBack(input_handle=items, element_shape=-1, **FLOAT)
    return [
        *(
            stack(pushed),
            stack(rest),
            last,
            stack(tf.zeros_like(items)),
            stack(tf.add_n([items, items, reserved])),
        ),
        stack(raw.TensorListSetItem(input_handle=reserved, index=at, item=x[0])),
        stack(
            raw.TensorListSetItem(input_handle=items, index=4, item=x[0], resize_if_index_out_of_bounds=True)
        ),
        stack(raw.TensorListResize(input_handle=items, size=5)),
        stack(raw.TensorListScatter(tensor=x, indices=[2, 0, 1], element_shape=-1)),
        stack(raw.TensorListScatterV2(tensor=x, indices=[4, 0, 1], element_shape=-1, num_elements=6)),
        stack(raw.TensorListScatterIntoExistingList(input_handle=items, tensor=-x[:1], indices=[at])),
        raw.TensorListGetItem(input_handle=items, index=at, element_shape=-1, **FLOAT),
        raw.TensorListGather(input_handle=items, indices=[at, 0], element_shape=-1, **FLOAT),
        raw.TensorListLength(input_handle=rest),
        raw.TensorListElementShape(input_handle=items, shape_type=tf.int64),
        *raw.TensorListConcat(input_handle=pieces, **FLOAT),
        *raw.TensorListConcatV2(input_handle=reserved, element_shape=-1, leading_dims=[], **FLOAT),
    ]


def test_list_ops_and_their_bounds():
    def build():
        x, at = tf1.placeholder(tf.float32, [3, 2]), tf1.placeholder(tf.int32, [])
        results = list_ops(x, at)
        return [(results, {x: floats(3, 2), at: index}) for index in (1, 3, -1)]

    _, *failures = agree(build)
    assert all(isinstance(error, jaxops.errors.InvalidArgumentError) for error in failures)


def test_list_ops_compile_and_differentiate():
    def build(x, at):
        results = list_ops(x, at)
        return sum(tf.reduce_sum(y * y) for y in [*results[:3], results[5], *results[11:13], results[15]])

    agree_traced(build, floats(3, 2), np.int32(2))


def test_batches_of_lists_and_lists_of_strings():
    def build():
        items = raw.TensorListFromTensor(tensor=floats(2, 2), element_shape=[2])
        batch = raw.TensorListPushBackBatch(
            input_handles=tf.stack([items, items]), tensor=floats(2, 2, seed=1)
        )
        joined = raw.TensorListConcatLists(input_a=batch, input_b=batch, **FLOAT)
        words = tf.map_fn(lambda word: word + "!", tf.constant(["a", "b\0"]))
        return [[stack(joined[1]), words]]

    agree(build)


def test_a_full_or_empty_list_is_an_error():
    def build():
        empty = raw.EmptyTensorList(element_shape=-1, max_num_elements=0, **FLOAT)
        popped = raw.TensorListPopBack(input_handle=empty, element_shape=-1, **FLOAT)
        return [raw.TensorListPushBack(input_handle=empty, tensor=1.0).op, popped[1], stack(empty)]

    assert all(isinstance(error, jaxops.errors.InvalidArgumentError) for error in agree(build))


def test_tensor_arrays(control_flow):
    def build():
        x = tf1.placeholder(tf.float32, [3, 2])
        array = (
            tf.TensorArray(tf.float32, 1, dynamic_size=True, clear_after_read=False).unstack(x).write(3, x[0])
        )
        ragged = tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, [1, 2])
        results = [array.stack(), array.read(1) * array.read(1), array.gather([2, 0]), ragged.concat()]
        twice = tf.TensorArray(tf.float32, 1).write(0, 1.0).write(0, 2.0).read(0)
        closed = tf.TensorArray(tf.float32, 1).close()
        return [([results, array.size(), tf.gradients(results, x)], {x: floats(3, 2)}), twice, closed]

    agree(build)


@pytest.mark.parametrize("version", ["", "V2"])
def test_the_retired_tensor_array_ops_share_the_bodies_of_version_3(version):
    def op(name, **arguments):
        return getattr(jaxops.raw_ops, f"TensorArray{name}{version}")(**arguments)

    x, kept = floats(3, 2), {"dtype": np.float32, "clear_after_read": False}
    array = {"handle": op("", size=4, **kept), "flow_in": 0.0}
    op("Scatter", indices=[2, 0, 1], value=x, **array)
    op("Write", index=3, value=x[0], **array)
    np.testing.assert_array_equal(op("Gather", indices=[3, 0], dtype=np.float32, **array), x[:2])
    gradient = {**array, "handle": op("Grad", source="g", **array)}
    for _ in range(2):
        op("Write", index=1, value=x[1], **gradient)
    np.testing.assert_array_equal(op("Read", index=1, dtype=np.float32, **gradient), 2 * x[1])
    other = {"handle": op("", size=2, **kept), "flow_in": 0.0}
    op("Split", value=x, lengths=[2, 1], **other)
    np.testing.assert_array_equal(op("Concat", dtype=np.float32, **other).value, x)
    assert op("Size", **other) == 2
    op("Close", handle=other["handle"])
    with pytest.raises(jaxops.errors.InvalidArgumentError, match="closed"):
        op("Size", **other)
    whole = {"handle": op("", size=3, **kept), "flow_in": 0.0}
    jaxops.raw_ops.TensorArrayUnpack(value=x, **whole)
    np.testing.assert_array_equal(jaxops.raw_ops.TensorArrayPack(dtype=np.float32, **whole), x)


def test_a_gradient_array_with_a_leading_shape():
    def build():
        handle, flow = raw.TensorArrayV3(size=1, dtype=tf.float32)
        flow = raw.TensorArrayWriteV3(handle=handle, index=0, value=[1.0, 2.0], flow_in=flow)
        handle, flow = raw.TensorArrayGradWithShape(
            handle=handle, flow_in=flow, shape_to_prepend=[3], source="g"
        )
        return [raw.TensorArrayReadV3(handle=handle, index=0, flow_in=flow, dtype=tf.float32)]

    assert agree(build)[0].shape == (3, 2)


@pytest.mark.parametrize("version", ["", "V2"])
def test_stacks(version):
    def build():
        handle = (
            raw.StackV2(max_size=-1, elem_type=tf.float32) if version else raw.Stack(elem_type=tf.float32)
        )
        push, pop, close = (getattr(raw, f"Stack{name}{version}") for name in ("Push", "Pop", "Close"))
        with tf.control_dependencies([push(handle=handle, elem=push(handle=handle, elem=[1.0, 2.0])[0])]):
            top = pop(handle=handle, elem_type=tf.float32)
        with tf.control_dependencies([top]):
            return [[top, close(handle=handle)], pop(handle=handle, elem_type=tf.int32).op.inputs[0].op]

    assert agree(build)[0][0] == 1


def test_optionals_maps_and_composites():
    def build():
        p, x = tf1.placeholder(tf.bool, []), tf.constant([1.0, 2.0])
        maybe = tf.cond(p, lambda: raw.OptionalFromValue(components=[x]), lambda: raw.OptionalNone())
        value = raw.OptionalGetValue(
            optional=tf.add_n([maybe, maybe]), output_types=[tf.float32], output_shapes=[[2]]
        )
        entries = raw.TensorMapInsert(input_handle=raw.EmptyTensorMap(), key="a", value=x)
        erased = raw.TensorMapErase(input_handle=entries, key="a", value_dtype=tf.float32)
        from tensorflow.python.ops import composite_tensor_ops as composites

        ragged = tf.ragged.constant([[1], [2, 3]])
        encoded = composites.composite_tensor_to_variants(ragged)
        return [
            *[
                (y, {p: side})
                for side in (True, False)
                for y in (raw.OptionalHasValue(optional=maybe), value)
            ],
            raw.TensorMapLookup(input_handle=entries, key="a", value_dtype=tf.float32),
            raw.TensorMapLookup(input_handle=erased, key="a", value_dtype=tf.float32),
            [raw.TensorMapSize(input_handle=erased), raw.TensorMapHasKey(input_handle=entries, key="a")],
            raw.TensorMapStackKeys(input_handle=entries, key_dtype=tf.string),
            composites.composite_tensor_from_variant(encoded, ragged._type_spec).values,
        ]

    agree(build)


def test_a_fake_parameter_has_its_shape():
    graph, name = built(lambda: raw.FakeParam(dtype=tf.float32, shape=[2]))
    assert jaxops.Session(graph).run(name).tolist() == [0, 0]
