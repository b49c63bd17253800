import jax
import numpy as np
import pytest

from jaxops import errors, raw_ops

from oracle import floats, ints, row, table

test_bitcast = table(
    row("Bitcast", input=floats(2, 3), type=np.int32),
    row("Bitcast", input=floats(), type=np.uint8),
    row("Bitcast", input=ints(3, 4, dtype=np.int8), type=np.int32),
    row("Bitcast", input=floats(2, dtype=np.complex64), type=np.uint16),
    row("Bitcast", input=floats(3, 2), type=np.complex64),
    row("Bitcast", input=floats(2, dtype=np.float64), type=np.int32),
    row("Bitcast", input=ints(0, 2, dtype=np.int16), type=np.float32),
    row("Bitcast", input=ints(3, dtype=np.int8), type=np.int32).fails(),
)


def test_64_bits_are_not_cut_in_silence():
    with pytest.raises(errors.UnimplementedError, match="enable_x64"):
        jax.jit(lambda x: raw_ops.Bitcast(input=x, type=np.int64))(ints(2))
