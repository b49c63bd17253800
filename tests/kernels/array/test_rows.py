import jax
import numpy as np
import pytest

from jaxops.kernels.array import rows

from oracle import assert_same, floats

ROWS = np.int32([3, -1, 0, 3, 2, -1, 3, 0, 1])


@pytest.mark.parametrize("size", [4, 10**6])
def test_first_occurrences_in_small_and_large_tables(size):
    firsts = np.asarray(rows.first_occurrences(jax.numpy.asarray(ROWS), size))
    assert firsts[ROWS >= 0].tolist() == [0, 2, 0, 4, 0, 2, 8]


def test_only_the_last_update_of_a_row_is_left_for_an_unordered_scatter():
    assert rows._without_overwritten(jax.numpy.asarray(ROWS), 4).tolist() == [-1, -1, -1, -1, 2, -1, 3, 0, 1]


def test_repeated_rows_are_updated_in_turn():
    table, operands = floats(5, 2), floats(len(ROWS), 2)
    wanted = table.copy()
    for at, operand in zip(ROWS[ROWS >= 0], operands[ROWS >= 0]):
        wanted[at] = wanted[at] * 2 + operand
    update = jax.jit(lambda *arrays: rows.update_rows(*arrays, lambda row, operand: [row * 2 + operand]))
    assert_same(update([table], ROWS, operands)[0], wanted)
