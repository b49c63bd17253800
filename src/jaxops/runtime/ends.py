"""The inputs and outputs of a model by flat name: a signature's, or the likely ones of a bare graph."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxops.errors import InvalidArgumentError, OpError
from jaxops.formats.signatures import TensorSpec
from jaxops.graph import Graph, Op
from jaxops.runtime.feeds import Feed
from jaxops.runtime.model import Model, Signature
from jaxops.runtime.variables import ancestors, node_name
from jaxops.schema import dtypes
from jaxops.schema.names import suggest

_HOUSEKEEPING = re.compile(
    r"(^|/)(save|gradients|Initializer|report_uninitialized_\w+?)(_\d+)?/|/read$|/Read/"
)
_NOT_RESULTS = re.compile(r"Const|Placeholder|Summary|^Var|Initialized|Assign|Apply|Switch|Exit|Enter")


def likely_outputs(graph: Graph) -> list[str]:
    """The tensors that nothing uses, apart from gradients and what saves or initialises."""
    nodes = [op for op in graph.operations if not _HOUSEKEEPING.search(op.name)]
    results = [op for op in nodes if not re.search("Summary|Apply|Assign", op.op_type)]
    used = {node_name(name) for op in results for name in op.node_def.input}
    return [f"{op.name}:0" for op in nodes if op.name not in used and _is_result(op)]


def _is_result(op: Op) -> bool:
    if _NOT_RESULTS.search(op.op_type) or not op.node_def.input:
        return False
    try:
        return bool(op.outputs) and op.outputs[0].dtype not in (dtypes.resource, dtypes.variant)
    except OpError:
        return True


def placeholders(
    graph: Graph, outputs: Iterable[str], ops: tuple[str, ...] = ("Placeholder", "PlaceholderV2")
) -> list[str]:
    """The tensors that these outputs need fed, in the graph's order."""
    needed = {node.name for node in ancestors(graph, outputs) if node.op in ops}
    return [f"{op.name}:0" for op in graph.operations if op.name in needed]


def flat_names(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    """The tensor for each key; for a sparse one, `key.indices`, `key.values` and `key.dense_shape`."""
    return {flat: name for key, spec in specs.items() for flat, name in zip(spec.flat_keys(key), spec.names)}


class Ends(NamedTuple):
    """Tensor names, by the names under which the user knows them."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    signature: Signature | None  # if the outputs are its own

    def tensor(self, graph: Graph, name: str) -> str:
        """The tensor that an input's key, or a tensor's or node's name, stands for."""
        if name in self.inputs:
            return self.inputs[name]
        if self.signature and node_name(name) not in graph._ops:
            raise InvalidArgumentError(
                f"the signature {self.signature.name!r} has no input {name!r}{suggest(name, self.inputs)}"
            )
        return graph.tensor(name).name


def choose_ends(model: Model, signature: str | None, outputs: list[str]) -> Ends:
    """A signature's ends or, with `outputs` or no signature, those of a cut of the graph."""
    if signature is None and (outputs or not model.signatures):
        chosen = model.signatures.get("serving_default")
    else:
        chosen = model.default_signature() if signature is None else model.signatures[signature]
    keys = flat_names(chosen.outputs) if chosen else {}
    if chosen and not outputs:
        return Ends(flat_names(chosen.inputs), keys, chosen)
    if not outputs and not 0 < len(outputs := likely_outputs(model.graph)) <= 8:
        likely = f"; likely ones are {', '.join(outputs[:8])}" if outputs else ""
        raise InvalidArgumentError(f"the model has no signature, so name its outputs with --outputs{likely}")
    tensors = {name: keys.get(name) or model.graph.tensor(name).name for name in outputs}
    needed = placeholders(model.graph, tensors.values())
    keyed = {name: key for key, name in flat_names(chosen.inputs).items()} if chosen else {}
    return Ends({keyed.get(name, name): name for name in needed}, tensors, None)


def named_feeds(graph: Graph, ends: Ends, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays by input key or tensor name, as a value for each tensor to feed."""
    feeds: dict[str, Any] = {}
    specs = ends.signature.inputs if ends.signature else {}
    for name, value in arrays.items():
        names = specs[name].names if name in specs else [ends.tensor(graph, name)]
        for tensor, array in zip(names, specs[name].flatten(name, value) if name in specs else [value]):
            if feeds.setdefault(tensor, array) is not array:
                raise InvalidArgumentError(f"there are two arrays for the tensor {tensor!r}; keep one")
    if ends.signature:
        given = {key: spec for key, spec in specs.items() if feeds.keys() >= set(spec.names)}
        feeds |= ends.signature._feeds(
            (), {key: spec.pack([feeds[n] for n in spec.names]) for key, spec in given.items()}
        )
    return feeds


def random_feeds(graph: Graph, ends: Ends, unknown: int = 2) -> dict[str, np.ndarray]:
    """Seeded values of each input's type and shape: floats in [0, 1), and integers that are 0 or 1."""
    generator, feeds = np.random.default_rng(0), {}
    for key, name in ends.inputs.items():
        feed = Feed(graph.tensor(name))
        if feed.shape is None or feed.dtype is None or not feed.dtype.is_numeric:
            raise InvalidArgumentError(f"no value can be made up for the input {key!r}; give the inputs")
        values = generator.random([unknown if dim is None else dim for dim in feed.shape])
        feeds[name] = np.asarray(values if feed.dtype.is_inexact else values < 0.5, feed.dtype.numpy)
    return feeds
