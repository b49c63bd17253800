import inspect

import jax
import numpy as np
import pytest
from tensorflow.python.ops import gen_math_ops as theirs

import jaxops
from jaxops import gen_math_ops, ops
from jaxops.errors import InvalidArgumentError

from oracle import assert_same, floats

A = floats(2, 16)


def test_every_function_has_tensorflows_signature():
    names = [
        name.removesuffix("_eager_fallback") for name in vars(theirs) if name.endswith("_eager_fallback")
    ]
    assert len(names) > 150
    for name in names:
        ours, wanted = (
            inspect.signature(getattr(module, name)).parameters for module in (gen_math_ops, theirs)
        )
        assert list(ours) == list(wanted), name
        for key, parameter in ours.items():
            default = wanted[key].default
            assert parameter.default == (pytest.approx(default) if isinstance(default, float) else default)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: gen_math_ops.mat_mul(x, A, transpose_b=True, name="y"), A @ A.T),
        (lambda x: gen_math_ops._sum(x, axis=1, name="y"), A.sum(1)),
        (lambda x: gen_math_ops.select(x > 0, x=x, y=-x, name="y"), abs(A)),
        (lambda x: gen_math_ops.add_eager_fallback_dyn(x, 1, "y", None), A + 1),
        (lambda x: gen_math_ops.add_n_fn([x, x], "y"), A + A),
        (lambda x: gen_math_ops.compare_and_bitpack(x, 0.5, "y"), np.packbits(A > 0.5, -1)),
        (lambda x: gen_math_ops.compare_and_bitpack(x > 0, True, "y"), np.packbits(A > 0, -1)),
    ],
)
def test_a_function_computes_on_arrays_and_builds_on_outputs(call, expected):
    x = ops.placeholder(jaxops.Scope.new_root_scope(), dtype="float32", shape=[None, 16])
    y = call(x)
    assert y.name == "y:0"
    for got in (call(A), jax.jit(call)(A), jaxops.Session(x.graph).run(y, {x: A})):
        assert_same(got, expected)


def test_mistakes():
    with pytest.raises(AttributeError, match="did you mean 'mat_mul'"):
        gen_math_ops.matmul(A, A)
    with pytest.raises(InvalidArgumentError, match="8 divides"):
        gen_math_ops.compare_and_bitpack(A[:, 1:], 0)
