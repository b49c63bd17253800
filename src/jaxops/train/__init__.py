"""A ready training step and loop for a converted model and any optax optimiser."""

from jaxops.train.optimizers import adam
from jaxops.train.trainer import Trainer

__all__ = ["Trainer", "adam"]
