"""Handles that stand for nothing, and the ops that end the life of the anonymous ones."""

from jaxops.kernels import Resource, Variant, kernel
from jaxops.kernels.data.dataset import DATA


class Deleter(Variant):
    """Ties a resource's life to a tensor in TensorFlow. Here a resource lives while it is referred to."""


class Dummy(Resource):
    """Tells a dataset to make a resource of its own. Those that it could so replace derive from this."""


kernel("DummySeedGenerator", "DummyMemoryCache", "DummyIterationCounter", host=DATA)(lambda: Dummy())


@kernel("DeleteIterator", "DeleteMemoryCache", "DeleteSeedGenerator", "DeleteRandomSeedGenerator", host=DATA)
def delete(handle: Resource, deleter: Variant) -> None:
    handle.close()
