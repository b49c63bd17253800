import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from jaxops import errors, raw_ops
from jaxops.kernels.array import slicing

from oracle import assert_same, floats, row, strings, table

X = floats(4, 5, 3)


def spec(*index):
    """StridedSlice's arguments for a Python index."""
    slices = [each if isinstance(each, slice) else slice(0, 0) for each in index]

    def mask(test):
        return sum(1 << at for at, each in enumerate(index) if test(each))

    def single(each):
        return not (each is None or each is ... or isinstance(each, slice))

    return {
        "begin": [i if single(i) else s.start or 0 for i, s in zip(index, slices)] or np.int32([]),
        "end": [i + 1 if single(i) else s.stop or 0 for i, s in zip(index, slices)] or np.int32([]),
        "strides": np.int32([each.step or 1 for each in slices]),
        "begin_mask": mask(lambda each: isinstance(each, slice) and each.start is None),
        "end_mask": mask(lambda each: isinstance(each, slice) and each.stop is None),
        "ellipsis_mask": mask(lambda each: each is ...),
        "new_axis_mask": mask(lambda each: each is None),
        "shrink_axis_mask": mask(single),
    }


def at(index):
    return spec(*index)


test_single_indices = table(
    row("StridedSlice", input=X, **at(np.s_[-1, ..., None, ::-2])).grad(),
    row("StridedSlice", input=strings(["a", "b"]), **spec(1)),
    row("StridedSlice", input=X, **spec(4)).fails(),
    row("StridedSlice", input=X, **spec(0, 0, 0, 0)).fails(),
    row("StridedSlice", input=X, **spec(..., ...)).fails(),
    row("StridedSlice", input=X, begin=[0], end=[1], strides=[0]).fails(),
    row("StridedSliceGrad", shape=X.shape, dy=floats(2, 3), **at(np.s_[::-3, 2])).grad(),
    row("StridedSliceGrad", shape=X.shape, dy=floats(3, 3), **at(np.s_[::-3, 2])).fails(),
    row("TensorStridedSliceUpdate", input=X, value=floats(3, 3), **at(np.s_[1, ::2])).grad(),
    row("TensorStridedSliceUpdate", input=X, value=floats(1, 1, 3), **at(np.s_[1, ::2])),
    row("TensorStridedSliceUpdate", input=X, value=floats(2), **at(np.s_[1, ::2])).fails(),
    row("Slice", input=X, begin=[1, 2, 0], size=[2, 3, 1]).grad(),
    row("Slice", input=X, begin=[4, 0, 0], size=[0, 5, 3]),
    row("Slice", input=strings(["a", "b", "c"]), begin=np.int64([1]), size=np.int64([-1])),
    row("Slice", input=X, begin=[3, 0, 0], size=[2, 1, 1]).fails(),
    row("Slice", input=X, begin=[-1, 0, 0], size=[1, 1, 1]).fails(),
    row("Slice", input=X, begin=[5, 0, 0], size=[-1, 1, 1]).fails(),
)


@given(basic_indices(X.shape, allow_newaxis=True))
def test_any_index_reads_and_writes_as_in_numpy(index):
    arguments = spec(*(index if isinstance(index, tuple) else [index]))
    value, written = floats(*X[index].shape, seed=1), X.copy()
    written[index] = value

    def both(x):
        update = raw_ops.TensorStridedSliceUpdate(input=x, value=value, **arguments)
        return raw_ops.StridedSlice(input=x, **arguments), update

    for read, update in both(X), jax.jit(both)(X):
        assert_same(read, X[index])
        assert_same(update, written)


@given(st.data())
def test_numpy_and_the_window_read_any_arguments_alike(data):
    entries = st.integers(-6, 6) | st.sampled_from([-(2**63), 2**63 - 1])
    count = data.draw(st.integers(0, 4))
    begin, end = (np.int64(data.draw(st.lists(entries, min_size=count, max_size=count))) for _ in "be")
    strides = np.int64(data.draw(st.lists(st.integers(-2, 3), min_size=count, max_size=count)))
    masks = [data.draw(st.just(0) | st.integers(0, 31)) for _ in range(5)]
    names = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"

    def read():
        return raw_ops.StridedSlice(input=X, begin=begin, end=end, strides=strides, **dict(zip(names, masks)))

    try:
        want = slicing.strided_window(X.shape, begin, end, strides, *masks).read(X, np)
    except errors.InvalidArgumentError:
        with pytest.raises(errors.InvalidArgumentError):
            read()
    else:
        assert_same(read(), want)


def test_a_traced_index_is_batched_and_differentiated():
    def pick(x, i):
        return raw_ops.StridedSlice(input=x, **spec(slice(None), i))

    indices = np.int32([0, -1, 2])
    assert_same(jax.vmap(pick, (None, 0), 1)(X, indices), X[:, indices])
    assert_same(jax.jit(lambda i: jax.jvp(lambda x: pick(x, i), [X], [2 * X])[1])(3), 2 * X[:, 3])


def test_a_slice_of_unknowable_size_is_refused_in_a_trace():
    with pytest.raises(errors.UnimplementedError, match="size of the slice"):
        jax.jit(lambda end: raw_ops.StridedSlice(input=X, begin=[0], end=end, strides=[1]))(np.int32([2]))
