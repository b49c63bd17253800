"""Runs a graph that an op holds as a string, such as a serialised dataset."""

from collections.abc import Mapping
from typing import Any

from jaxops.compiler import validate
from jaxops.compiler.lower import lower
from jaxops.compiler.plan import Plan
from jaxops.graph import load_graph
from jaxops.kernels.store import Store
from jaxops.schema.messages import Message


def run_graph(store: Store, graph_def: Message, fetch: str, feeds: Mapping[str, Any]) -> Any:
    graph = load_graph(graph_def.SerializeToString())
    program = lower(graph, store, [*map(graph.tensor, feeds)], [graph.tensor(fetch)], [])
    validate.raise_problems(program)
    return Plan.of(program, store).run([*feeds.values()])[0]


Store.run_graph = run_graph
