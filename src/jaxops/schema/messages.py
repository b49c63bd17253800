"""TensorFlow's protobuf classes by name (`messages.GraphDef`), from a private descriptor pool.

The pool is separate from an installed TensorFlow's, so exchange bytes with it, not messages.
"""

import functools
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any  # the classes exist only at run time


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    data = resources.files(__package__).joinpath("data/messages.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool


def message_class(full_name: str) -> Any:
    """The class of a message, such as `tensorflow.tpu.TopologyProto`. KeyError if there is none."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(full_name))


def __getattr__(name: str) -> Any:
    if name[:1].isupper():
        try:
            globals()[name] = message_class(f"tensorflow.{name}")
            return globals()[name]
        except KeyError:
            pass
    raise AttributeError(f"TensorFlow has no message named {name!r}")
