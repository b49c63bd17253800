import jax
import numpy as np
import pytest

from jaxops import errors, raw_ops
from jaxops.kernels.values import PADDING_INDEX

from oracle import assert_same, floats, ints, row, strings, table

test_gather = table(
    row("Gather", params=floats(4, 2), indices=[[3, 0], [3, 1]]).grad(),
    row("Gather", params=strings(["a", "b"]), indices=1, validate_indices=False),
    row("Gather", params=floats(4, 0), indices=[7]),
    row("Gather", params=floats(4), indices=[-1]).fails(),
    row("Gather", params=floats(0), indices=[0]).fails(),
    row("GatherV2", params=floats(2, 4, 3), indices=np.int64([[1, 1, 3]]), axis=-2).grad(),
    row("GatherV2", params=floats(2, 3, 4, 2), indices=ints(2, 5, high=4), axis=2, batch_dims=1).grad(),
    row("GatherV2", params=ints(2, 3, 4), indices=ints(2, 3, 2, high=4), axis=2, batch_dims=-1),
    row("GatherV2", params=[True, False], indices=np.int16([1, 0]), axis=0),
    row("GatherV2", params=floats(2, 3), indices=ints(3, 1, high=3), axis=1, batch_dims=1).fails(),
    row("GatherV2", params=floats(2, 3), indices=[0], axis=2).fails(),
)

test_gather_nd = table(
    row("GatherNd", params=floats(3, 4, 2), indices=[[[2, 3]], [[0, 1]], [[2, 3]]]).grad(),
    row("GatherNd", params=strings([["a", "b"]]), indices=[0, 1]),
    row("GatherNd", params=floats(2, 3), indices=ints(2, 0)),
    row("GatherNd", params=floats(0, 3), indices=ints(0, 1)),
    row("GatherNd", params=floats(2, 3), indices=[[-1], [1], [2]], bad_indices_policy="IGNORE"),
    row("GatherNd", params=floats(2, 3), indices=[[0, 3]]).fails(),
    row("GatherNd", params=floats(2), indices=[[0, 0]]).fails(),
    row("GatherNd", params=floats(2), indices=[[0]], bad_indices_policy="SKIP").fails(),
)


def test_the_error_names_the_index():
    with pytest.raises(errors.InvalidArgumentError, match=r"indices\[1\] = 4 is not in \[0, 4\)"):
        raw_ops.Gather(params=floats(4), indices=[0, 4])


@pytest.mark.parametrize("place", [np.asarray, jax.numpy.asarray])
def test_padding_gives_a_row_of_zeros(place):
    picked = raw_ops.Gather(params=place(np.float32([[1, 2], [3, 4]])), indices=[1, PADDING_INDEX])
    assert_same(picked, np.float32([[3, 4], [0, 0]]))


def test_strings_are_gathered_by_indices_on_a_device():
    assert raw_ops.Gather(params=strings(["a", "b"]), indices=jax.numpy.array([1])).tolist() == [b"b"]
