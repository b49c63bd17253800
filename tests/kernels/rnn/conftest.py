import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """These loops take far longer to optimise than to run."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
