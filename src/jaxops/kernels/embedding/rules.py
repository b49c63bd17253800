"""The optimiser of a table, as its OptimizationParameters describe it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops.errors import UnimplementedError
from jaxops.kernels import Array
from jaxops.kernels.optimizers import rules
from jaxops.kernels.optimizers.rules import Updated
from jaxops.schema.messages import Message

_DISABLED = 2  # of GradientAccumulationStatus


class Optimizer(NamedTuple):
    op_name: str | None  # as in its Load and Retrieve ops
    slots: tuple[float, ...]  # their first values, in the order of those ops
    # From its message, the rate, the rows of the parameters and of each slot, and the gradient.
    rule: Callable[..., Sequence[Array]] | None = None


def _adam(p: Message, lr: Array, var: Array, m: Array, v: Array, grad: Array) -> Updated:
    """The bias is left for a dynamic learning rate to correct."""
    settings = {"beta1": p.beta1, "beta2": p.beta2, "epsilon": p.epsilon, "use_nesterov": False}
    new, m, v = rules.adam(var, m, v, grad, beta1_power=0.0, beta2_power=0.0, lr=lr, **settings)
    return var - lr * m / jnp.sqrt(v + p.epsilon**2) if p.use_sum_inside_sqrt else new, m, v


def _adagrad_momentum(p: Message, lr: Array, var: Array, accum: Array, mom: Array, grad: Array) -> Updated:
    accum = accum + grad**2 if p.beta2 == 1 else p.beta2 * accum + (1 - p.beta2) * grad**2
    scale = (accum + p.epsilon) ** (-1 / p.exponent)
    mom = p.momentum * mom + scale
    return var - lr * grad * (p.momentum * mom + scale if p.use_nesterov else mom), accum, mom


def _centered(p: Message, lr: Array, var: Array, ms: Array, mom: Array, mg: Array, grad: Array) -> Updated:
    var, mg, ms, mom = rules.centered_rms_prop(
        var, mg, ms, mom, grad, lr=lr, rho=p.rho, momentum=p.momentum, epsilon=p.epsilon
    )
    return var, ms, mom, mg


def _ftrl(p: Message, lr: Array, *values: Array) -> Updated:
    l2 = p.l2 + p.beta / (2 * lr) if p.beta else p.l2
    return rules.ftrl(
        *values, lr=lr, l1=p.l1, l2=l2, lr_power=p.lr_power, multiply_linear_by_lr=p.multiply_linear_by_lr
    )


def _lion(p: Message, lr: Array, var: Array, m: Array, grad: Array) -> Updated:
    return var - lr * jnp.sign(p.beta1 * m + (1 - p.beta1) * grad), p.beta2 * m + (1 - p.beta2) * grad


def _proximal_yogi(p: Message, lr: Array, var: Array, v: Array, m: Array, grad: Array) -> Updated:
    m, v = p.beta1 * m + (1 - p.beta1) * grad, v + (1 - p.beta2) * jnp.sign(grad**2 - v) * grad**2
    return *rules.proximal_descent(var, m, alpha=lr / (jnp.sqrt(v) + p.epsilon), l1=p.l1, l2=p.l2), v, m


def _plain(rule: Callable[..., Updated], *fields: str, **fixed: Any) -> Callable[..., Updated]:
    """One of the ordinary rules, whose settings have the names of the message's fields."""
    return lambda p, lr, *values: rule(*values, lr=lr, **{name: getattr(p, name) for name in fields}, **fixed)


# Those with no rule can be loaded, looked up and retrieved. TensorFlow does not publish how they train.
OPTIMIZERS = {
    "adadelta": Optimizer("Adadelta", (0, 0), _plain(rules.adadelta, "rho", "epsilon")),
    "adagrad": Optimizer("Adagrad", (0.1,), _plain(rules.adagrad, update_slots=True)),
    "adagrad_momentum": Optimizer("AdagradMomentum", (0, 0), _adagrad_momentum),
    "adam": Optimizer("ADAM", (0, 0), _adam),
    "assign": Optimizer(None, (), lambda p, lr, var, grad: (grad,)),
    "bounded_adagrad": Optimizer(None, (0.1,)),
    "centered_rms_prop": Optimizer("CenteredRMSProp", (1, 0, 0), _centered),
    "frequency_aware_adagrad": Optimizer(None, (0.1, 0)),
    "frequency_estimator": Optimizer("FrequencyEstimator", (0,)),
    "ftrl": Optimizer("FTRL", (0.1, 0), _ftrl),
    "lion": Optimizer(None, (0,), _lion),
    "mdl_adagrad_light": Optimizer("MDLAdagradLight", (0.1, 0, 0)),
    "momentum": Optimizer("Momentum", (0,), _plain(rules.classic_momentum, "momentum", "use_nesterov")),
    "online_yogi": Optimizer(None, (0.1, 0)),
    "proximal_adagrad": Optimizer("ProximalAdagrad", (0.1,), _plain(rules.proximal_adagrad, "l1", "l2")),
    "proximal_yogi": Optimizer("ProximalYogi", (0.1, 0), _proximal_yogi),
    "rms_prop": Optimizer("RMSProp", (1, 0), _plain(rules.rms_prop, "rho", "momentum", "epsilon")),
    "stochastic_gradient_descent": Optimizer(
        "StochasticGradientDescent", (), lambda p, lr, *values: rules.gradient_descent(*values, alpha=lr)
    ),
}


def optimizer_name(settings: Message) -> str:
    name = settings.WhichOneof("parameters") or "stochastic_gradient_descent"
    if name not in OPTIMIZERS:
        raise UnimplementedError(f"a table's optimiser cannot be a {name}; choose one of {list(OPTIMIZERS)}")
    return name


def bounds(limits: Message) -> tuple[float, float]:
    return (
        limits.lower.value if limits.HasField("lower") else -np.inf,
        limits.upper.value if limits.HasField("upper") else np.inf,
    )


def accumulates(settings: Message) -> bool:
    """Whether an id that repeats takes one step, with the sum of its gradients, and not one each time."""
    return settings.gradient_accumulation_status != _DISABLED


def is_lazy(settings: Message) -> bool:
    """Whether a step leaves alone the rows that were not looked up."""
    return not (settings.adam.use_non_lazy_adam or settings.lion.use_non_lazy_lion)


def updated(settings: Message, lr: Array, var: Array, *slots_and_grad: Array) -> Updated:
    """The optimiser's rule, with the clipping and the decay that any of them may have."""
    name, (*slots, grad) = optimizer_name(settings), slots_and_grad
    rule = OPTIMIZERS[name].rule
    assert rule is not None
    decay = settings.weight_decay_factor * (
        lr if settings.multiply_weight_decay_factor_by_learning_rate else 1
    )
    grad = jnp.clip(grad, *bounds(settings.gradient_clipping_limits))
    var, *slots = rule(getattr(settings, name), lr, var - decay * var, *slots, grad)
    return jnp.clip(var, *bounds(settings.clipping_limits)), *slots
