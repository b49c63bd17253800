import numpy as np
import pytest


@pytest.fixture
def decoded():
    """Reads an array as scripts/record_trees.py writes it."""

    def decode(array):
        dtype, shape, flat = array
        return np.array([*map(bytes.fromhex, flat)] if dtype == "object" else flat, dtype).reshape(shape)

    return decode
