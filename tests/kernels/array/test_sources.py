import numpy as np
import pytest

import jaxops

from oracle import floats, row, table

test_sources = table(
    row("HostConst", value=floats(2), dtype=np.float32),
    row("Identity", input=floats(2)).grad(),
    row("IdentityN", input=[floats(2), np.int32(1)]),
    row("DebugGradientIdentity", input=floats(2)),
    row("PlaceholderWithDefault", input=floats(2), shape=[None]),
)


@pytest.mark.parametrize("op", ["Placeholder", "PlaceholderV2"])
def test_a_placeholder_has_no_value_of_its_own(op):
    with pytest.raises(jaxops.errors.InvalidArgumentError, match=r"fed a float32 value of shape \[2\]"):
        getattr(jaxops.raw_ops, op)(dtype=np.float32, shape=[2])


@pytest.mark.parametrize("op", ["RefIdentity", "DebugGradientRefIdentity"])
def test_a_reference_stays_one(op):
    variable = jaxops.raw_ops.VariableV2(shape=[], dtype=np.int32, shared_name=op)
    jaxops.raw_ops.Assign(ref=getattr(jaxops.raw_ops, op)(input=variable), value=np.int32(3))
    assert jaxops.raw_ops.CountUpTo(ref=variable, limit=9) == 3
