"""Runs tf.data pipelines on TensorFlow and on jaxops."""

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.framework import op_def_registry

import jaxops
from jaxops.schema import opdefs

from oracle import agree, built

tf1 = tf.compat.v1


def wrapped(variant, like):
    return dataset_ops._VariantDataset(variant, like.element_spec)


def raw(op, source, like=None, **arguments):
    """Apply a raw op that takes one dataset."""
    like = source if like is None else like
    made = getattr(tf.raw_ops, op)(input_dataset=source._variant_tensor, **like._flat_structure, **arguments)
    return wrapped(made, like)


def as_op(op, dataset, **inputs):
    """The dataset with its last op swapped for another version, on the same inputs and attributes."""
    old, new = dataset._variant_tensor.op, op_def_registry.get(op)
    spec = opdefs.get(old.type)
    attrs = spec.decode_attrs(old.node_def.attr)
    spans = opdefs.port_spans(spec.inputs, attrs)
    given = {port.name: list(old.inputs)[span] for port, span in zip(spec.inputs, spans)} | inputs
    flat = tf.nest.flatten([given[port.name] for port in new.input_arg])
    kept = {attr.name: old.node_def.attr[attr.name] for attr in new.attr if attr.name in old.node_def.attr}
    return wrapped(old.graph._create_op_internal(op, flat, attrs=kept).outputs[0], dataset)


def flat(structure):
    return tf.nest.flatten(structure, expand_composites=True)


def unoptimised(dataset):
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.autotune.enabled = False
    return dataset.with_options(options)


def steps_of(dataset, count):
    """The steps that fetch a dataset's cardinality, start an iterator, and take some elements."""
    iterator = tf1.data.make_initializable_iterator(dataset)
    return [dataset.cardinality(), iterator.initializer, *[flat(iterator.get_next())] * count]


def same(build, steps=12, rounds=1):
    """The cardinality, and each step's element or error after each initialisation, are TensorFlow's."""

    def run():
        cardinality, *once = steps_of(build(), steps)
        return [tf1.tables_initializer(), cardinality, *once * rounds]

    results = agree(run)[3:]
    assert not any(isinstance(x, jaxops.errors.FailedPreconditionError) for x in results[:1]), results[0]
    return results


def fetched(build, **options):
    """A session, and the dataset that TensorFlow code builds."""
    graph, name = built(lambda: build()._variant_tensor)
    session = jaxops.Session(graph, **options)
    return session, session.run(name)
