import jax
import pytest


@pytest.fixture
def quick_compiles():
    """For integer arithmetic, which takes long to optimise. Tests of float rounding need the optimiser."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
