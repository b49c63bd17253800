import jax
import numpy as np
import pytest
import tensorflow as tf

from jaxops import errors, raw_ops
from jaxops.kernels.array import filling

from oracle import bfloat16, floats, ints, row, strings, table

test_filling = table(
    row("Fill", dims=[2, 3], value=floats()).grad(),
    row("Fill", dims=np.int64([2]), value=strings("a")),
    row("Fill", dims=[-1], value=1).fails(),
    row("Fill", dims=[2], value=[1, 2]).fails(),
    row("ZerosLike", x=floats(2, 3, dtype=bfloat16)),
    row("ZerosLike", x=strings(["a", "b"])),
    row("OnesLike", x=floats(2, dtype=np.complex64)),
    row("OnesLike", x=[True, False]),
    row("Empty", shape=[2, 3], dtype=np.int64, init=True),
    row("BroadcastTo", input=floats(3, 1), shape=[2, 3, 4]).grad(),
    row("BroadcastTo", input=floats(3), shape=[2]).fails(),
)

test_tiling = table(
    row("Tile", input=floats(2, 3), multiples=[2, 3]).grad(),
    row("Tile", input=strings([["a", "b"]]), multiples=np.int64([2, 0])),
    row("Tile", input=floats(2), multiples=[1, 1]).fails(),
    row("TileGrad", input=floats(4, 6), multiples=[2, 3]).like(
        lambda x, multiples: tf.reduce_sum(tf.reshape(x, [2, 2, 3, 2]), [0, 2])
    ),
)

test_one_hot = table(
    row("OneHot", indices=[[0, -1], [2, 7]], depth=3, on_value=5.0, off_value=np.nan, axis=1),
    row("OneHot", indices=np.uint8([255, 3]), depth=300, on_value=True, off_value=False),
    row("OneHot", indices=1, depth=2, on_value=strings("y"), off_value=strings("n"), axis=0),
    row("OneHot", indices=ints(0, 2), depth=2, on_value=1, off_value=0),
    row("OneHot", indices=[1], depth=-1, on_value=1, off_value=0).fails(),
)


def test_a_known_fill_is_no_literal_in_the_program():
    program = jax.make_jaxpr(lambda x: raw_ops.Pack(values=[x, raw_ops.ZerosLike(x=x)]))(floats(100, 100))
    assert sum(np.size(constant) for constant in program.consts) <= 1


def test_a_huge_tiling_is_refused_before_it_is_allocated():
    with pytest.raises(errors.ResourceExhaustedError):
        raw_ops.Tile(input=floats(2, 2), multiples=[10**6, 10**6])


def test_one_hot_gives_its_values_no_gradient():
    def total(on):
        return raw_ops.OneHot(indices=[0], depth=2, on_value=on, off_value=0.0).sum()

    assert jax.grad(total)(1.0) == 0


def test_many_copies_of_a_known_row_take_no_memory():
    """Or a program would hold them all as a literal."""
    assert filling.tile(np.ones((1, 4)), np.array([9999, 1]), xp=np).strides[0] == 0
