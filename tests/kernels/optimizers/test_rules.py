import numpy as np
import pytest
import tensorflow as tf

import jaxops
from jaxops.kernels.values import PADDING_INDEX
from jaxops.schema import dtypes, opdefs

from oracle import agree, assert_same, bfloat16, floats, tf1

OPS = sorted(
    op
    for op in opdefs.names()
    if op.startswith(("Apply", "ResourceApply", "SparseApply", "ResourceSparseApply"))
)
SCALARS = {
    **{"lr": 0.3, "alpha": 0.4, "epsilon": 0.1, "rho": 0.9, "momentum": 0.7, "l1": 0.6, "l2": 0.2},
    **{"beta": 0.8, "beta1": 0.85, "beta2": 0.95, "beta1_power": 0.5, "beta2_power": 0.75},
    **{"logbase": 1.1, "sign_decay": 0.65, "l2_shrinkage": 0.15, "lr_power": -0.5, "global_step": 3},
}


def steps(op, dtype=np.float32, shape=(5, 2), indices=(3, 0, 3, 4, 3), gradient_shape=None, **changes):
    """Two applications of an op to fed gradients, with every variable read after each."""
    spec = opdefs.get(op)
    arguments, variables, feeds = {}, [], {}
    for number, port in enumerate(spec.inputs):
        if port.is_ref or port.dtype is dtypes.resource:
            low, high = {0: (-2, 2)}.get(number, (0, 0.5) if port.name == "mg" else (1, 2))
            start = floats(*shape, dtype=dtype, low=low, high=high, seed=number)
            variables.append(tf1.Variable(start, use_resource=not port.is_ref))
            arguments[port.name] = variables[-1]._ref() if port.is_ref else variables[-1].handle
        elif port.name in SCALARS:
            value = changes.pop(port.name, SCALARS[port.name])
            arguments[port.name] = np.array(value, np.int64 if port.dtype else dtype)
        else:
            rows = gradient_shape or ((len(indices), *shape[1:]) if "Sparse" in op else shape)
            value = np.int32(indices) if port.name == "indices" else floats(*rows, dtype=dtype)
            arguments[port.name] = tf1.placeholder(value.dtype)
            feeds[arguments[port.name]] = value
    apply = getattr(tf.raw_ops, op)(**arguments, **changes)
    reads = [variable.read_value() for variable in variables]
    return [tf1.global_variables_initializer(), (apply, feeds), reads, (apply, feeds), reads]


@pytest.mark.parametrize("op", OPS)
def test_every_op(op):
    agree(lambda: steps(op))


@pytest.mark.parametrize(
    ("op", "changes"),
    [
        ("ResourceApplyAdam", {"use_nesterov": True}),
        ("SparseApplyMomentum", {"use_nesterov": True}),
        ("ResourceSparseApplyKerasMomentum", {"use_nesterov": True}),
        ("ApplyAdagradV2", {"update_slots": False}),
        ("ApplyFtrl", {"lr_power": -0.3}),
        ("ApplyFtrlV2", {"lr_power": 0.5, "l2": -0.1, "l1": -0.1, "lr": -0.5, "l2_shrinkage": -0.1}),
        ("ResourceApplyFtrlV2", {"multiply_linear_by_lr": True}),
        ("SparseApplyFtrlV2", {"multiply_linear_by_lr": True, "lr_power": 0, "shape": (5,)}),
        ("ApplyProximalGradientDescent", {"l1": -1}),
        ("SparseApplyAdagradDA", {"l1": 0, "shape": (5,)}),
        ("ResourceSparseApplyAdagrad", {"indices": ()}),
        ("ResourceSparseApplyRMSProp", {"indices": (4, 1), "shape": (5, 2, 3)}),
        ("ResourceApplyAdam", {"dtype": np.complex64}),
        ("ResourceApplyAdadelta", {"dtype": np.float64, "shape": ()}),
        ("ResourceSparseApplyAdagrad", {"dtype": np.float16}),
        ("ResourceApplyFtrl", {"dtype": bfloat16}),
    ],
)
def test_attributes_types_and_shapes(op, changes):
    agree(lambda: steps(op, **changes))


@pytest.mark.parametrize(
    ("op", "changes"),
    [
        ("ResourceSparseApplyAdagrad", {"indices": (5,)}),
        ("SparseApplyMomentum", {"indices": (-1,)}),
        ("SparseApplyAdadelta", {"gradient_shape": (5, 3)}),
        ("ResourceApplyAdam", {"gradient_shape": (1, 2)}),
        ("SparseApplyFtrl", {"lr_power": 0.5}),
        ("ResourceSparseApplyFtrlV2", {"l2_shrinkage": -1}),
        ("ApplyProximalAdagrad", {"lr": 0}),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(op, changes):
    assert isinstance(agree(lambda: steps(op, **changes))[1], jaxops.errors.InvalidArgumentError)


def test_padding_updates_no_row():
    ops = jaxops.raw_ops
    var, accum = (ops.VarHandleOp(dtype=np.float32, shape=[2], shared_name=f"padded {n}") for n in "va")
    for variable in var, accum:
        ops.AssignVariableOp(resource=variable, value=np.float32([1, 1]))
    indices = [1, PADDING_INDEX, PADDING_INDEX]
    ops.ResourceSparseApplyMomentum(
        var=var, accum=accum, lr=1.0, grad=[2.0, 3.0, 4.0], indices=indices, momentum=0.5
    )
    assert_same(ops.ReadVariableOp(resource=var, dtype=np.float32), np.float32([1, -1.5]))
