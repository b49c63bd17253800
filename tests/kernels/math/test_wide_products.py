"""The TPU's way of multiplying 64-bit integers, run on the CPU."""

import numpy as np
import pytest
from jax import lax

from oracle import ints, row, table


@pytest.fixture(autouse=True)
def as_on_a_tpu(monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, tpu, default: tpu(*args))


def large(*shape):
    return ints(*shape, dtype=np.int64, low=-(2**40), high=2**40)


test_products = table(
    row("MatMul", a=large(3, 2), b=large(4, 3), transpose_a=True, transpose_b=True),
    row("MatMul", a=large(2, 3), b=large(3, 4)),
    row("BatchMatMulV2", x=large(2, 1, 2, 3), y=large(5, 4, 3), adj_y=True),
    row("Einsum", inputs=[large(2, 3, 3, 4), large(1, 4, 5)], equation="...iij,...jk->k...i"),
)
