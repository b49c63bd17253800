import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf

import jaxops

from oracle import assert_same, floats

WEIGHTS = floats(4, 3)


def network(weights, x):
    return jnp.tanh(x.reshape(x.shape[0], -1) @ weights).ravel() / x.shape[0]


def saved(folder, shape="b, 2, 2", **options):
    module = tf.Module()
    module.weights = tf.Variable(WEIGHTS, name="weights")
    converted = jax2tf.convert(network, polymorphic_shapes=[None, shape], **options)
    spec = tf.TensorSpec([None, 2, 2], name="x")
    call = tf.function(lambda x: {"y": converted(module.weights, x)}, input_signature=[spec], autograph=False)
    tf.saved_model.save(module, str(folder), call)
    return jaxops.load(folder).default_signature()


@pytest.mark.parametrize("platforms", [["cpu"], ["tpu"], ["tpu", "cpu", "cuda"]], ids="+".join)
def test_a_saved_model_runs_at_any_batch_size(tmp_path, platforms):
    signature = saved(tmp_path, native_serialization_platforms=platforms)
    for batch in (1, 5):
        x = floats(batch, 2, 2)
        assert_same(signature(x=x)["y"], network(WEIGHTS, x))


def test_it_transforms_with_its_saved_gradient(tmp_path):
    f, x = jaxops.convert(saved(tmp_path)), floats(2, 3, 2, 2)
    total = jax.grad(lambda params: f(f.state.replace(params=params), x=x[0])[0]["y"].sum())
    assert_same(*jax.jit(total)(f.state.params).values(), jax.grad(lambda w: network(w, x[0]).sum())(WEIGHTS))
    mapped = jax.vmap(lambda x: f(f.state, x=x)[0]["y"])(x)
    assert_same(mapped, np.stack([network(WEIGHTS, part) for part in x]))


def test_a_shape_that_breaks_the_modules_constraint_is_refused(tmp_path):
    with pytest.raises(jaxops.errors.InvalidArgumentError, match=r"XlaCallModule.*\[3, 2, 2\]"):
        saved(tmp_path, "2*b, 2, 2")(x=floats(3, 2, 2))


def test_without_a_saved_gradient_it_names_the_remedy():
    exported = jax.export.export(jax.jit(jnp.sin))(floats(2))
    attrs = {"version": 9, "module": exported.mlir_module_serialized, "Sout": [[2]], "Tout": [np.float32]}
    assert_same(*jaxops.raw_ops.XlaCallModule(args=[floats(2)], **attrs), np.sin(floats(2)))
    with pytest.raises(jaxops.errors.UnimplementedError, match="with_gradient"):
        jax.grad(lambda x: jaxops.raw_ops.XlaCallModule(args=[x], **attrs)[0].sum())(floats(2))
    with pytest.raises(jaxops.errors.InvalidArgumentError):
        jaxops.raw_ops.XlaCallModule(args=[floats(2)], **attrs | {"module": b"not a module"})
