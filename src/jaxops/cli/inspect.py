"""`jaxops inspect`. It reads a model's files and runs none of its ops."""

import collections
import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import Annotated

import typer

from jaxops import ir
from jaxops.cli import options
from jaxops.cli.output import columns, say
from jaxops.errors import InvalidArgumentError, NotFoundError, OpError
from jaxops.executor.explain import describe
from jaxops.executor.plan import Plan
from jaxops.executor.wiring import lower
from jaxops.formats.access import UNCONFINED
from jaxops.formats.checkpoints import open_checkpoint
from jaxops.formats.model_files import ModelFiles, read_model
from jaxops.formats.signatures import tensor_spec
from jaxops.graph import Graph
from jaxops.graph.drawing import draw
from jaxops.graph.sketching import Item, fold, sketch
from jaxops.kernels import Store
from jaxops.passes import validate
from jaxops.passes.read import is_supported
from jaxops.passes.rewrites.replace import Part
from jaxops.runtime.ends import likely_outputs, placeholders
from jaxops.runtime.feeds import Feed
from jaxops.runtime.variables import graph_variables, object_variables, trainable_cells
from jaxops.schema import dtypes
from jaxops.schema.names import suggest
from jaxops.schema.tensors import format_shape

_MOST_OUTPUTS = 20


def command(
    model: options.ModelPath,
    signature: options.SignatureName = None,
    outputs: options.Outputs = None,
    tags: options.Tags = None,
    checkpoint: options.Checkpoint = None,
    drawing: Annotated[
        str | None,
        typer.Option("--graph", metavar="OUT.svg", help="Draw what the signature or the outputs need."),
    ] = None,
    part: Annotated[str | None, typer.Option(help="A name scope or function whose ends to show.")] = None,
) -> None:
    """Show a model's signatures and variables, what runs where, and every unsupported op."""
    if drawing is not None and not drawing.lower().endswith(".svg"):
        raise InvalidArgumentError(f"--graph writes SVG, so name a file that ends in .svg, not {drawing!r}")
    with contextlib.closing(read_model(model, tags, checkpoint)) as files:
        graph = Graph(files.graph_def)
        signatures = files.signature_defs
        if signature is not None and signature not in signatures:
            raise NotFoundError(f"the model has no signature {signature!r}{suggest(signature, signatures)}")
        named = [graph.tensor(name).name for name in options.split_names(outputs)]
        if part is not None:
            return _part(graph, files, signature, named, part)
        tagged = ", ".join(files.meta_graph.meta_info_def.tags)
        say(f"{files.kind} {files.location.name}{f', tags {tagged}' if tagged else ''}")
        say(f"{len(graph.operations):,} nodes, {len(graph._functions):,} functions")
        needed: set[str] = set()
        for name in [signature] if signature else [] if named else signatures:
            needed |= _signature(graph, files, name)
        if named or not signatures:
            needed |= _cut(graph, named)
        _variables(files, graph)
        _unsupported(graph, needed)
        if drawing is not None:
            _draw(graph, files, signature, named, drawing)


def _draw(graph: Graph, files: ModelFiles, signature: str | None, named: list[str], path: str) -> None:
    """Draws the program as it would run, with its calls inlined, or else the graph as it is stored."""
    signatures = files.signature_defs
    if named or not signatures:
        outputs = named or likely_outputs(graph)
        inputs = placeholders(graph, outputs)
    else:
        found = signatures[
            signature or ("serving_default" if "serving_default" in signatures else min(signatures))
        ]
        inputs, outputs = (
            [name for info in infos.values() for name in tensor_spec(info).names]
            for infos in (found.inputs, found.outputs)
        )
    try:
        feeds, fetches = ([*map(graph.tensor, names)] for names in (inputs, outputs))
        program = lower(graph, Store(), feeds, fetches, [], merge=False)
    except OpError:
        boxes = sketch(graph)
    else:
        results = {node for node, _ in program.results}
        items: dict[Hashable, Item] = {
            node: Item(
                node.name,
                node.op,
                bool(node.host) or dtypes.string in node.dtypes,
                [ir.source(ref)[0] for ref in node.inputs],
            )
            for node in [*program.args, *program.nodes]
            if node in results or not (node.forwards or node.op == "NoOp")
        }
        boxes = fold(items)
    with UNCONFINED.replacing(path) as file:
        file.write(draw(boxes).encode())
    say()
    say(f"Drew the graph in {path}")


def _part(graph: Graph, files: ModelFiles, signature: str | None, outputs: list[str], key: str) -> None:
    """What a function that replaces this part takes and gives, in order."""
    if not outputs and (signatures := files.signature_defs):
        chosen = signatures.get(signature or "serving_default") or next(iter(signatures.values()))
        outputs = [name for info in chosen.outputs.values() for name in tensor_spec(info).names]
    outputs = outputs or likely_outputs(graph)

    def show(part: Part) -> None:
        say(f"Part {part.scope}")
        sides = [("input", part.inputs), ("output", part.outputs)]
        rows = [["param", name, ""] for name in part.param_names]
        columns(rows + [[side, f"{r[0].name}:{r[1]}", ir.dtype_of(r)] for side, refs in sides for r in refs])

    cut = [[*map(graph.tensor, names)] for names in (placeholders(graph, outputs), outputs)]
    lower(graph, Store(), cut[0], cut[1], [], swaps={key: show})


def _signature(graph: Graph, files: ModelFiles, name: str) -> set[str]:
    found = files.signature_defs[name]
    inputs, outputs = (
        {key: tensor_spec(info) for key, info in sorted(infos.items())}
        for infos in (found.inputs, found.outputs)
    )
    say()
    say(f"Signature {name}")
    columns(
        [side, key, spec, spec.name]
        for side, specs in (("input", inputs), ("output", outputs))
        for key, spec in specs.items()
    )
    return _placement(
        graph, *([n for spec in specs.values() for n in spec.names] for specs in (inputs, outputs))
    )


def _cut(graph: Graph, named: list[str]) -> set[str]:
    outputs = named or likely_outputs(graph)
    inputs = placeholders(graph, outputs)
    optional = placeholders(graph, outputs, ("PlaceholderWithDefault",))
    say()
    say("Inputs and outputs" if named else "Likely inputs and outputs")
    rows = [["input", name, _described(graph, name)] for name in inputs]
    rows += [["optional", name, _described(graph, name)] for name in optional]
    columns(rows + [["output", name, _described(graph, name)] for name in outputs[:_MOST_OUTPUTS]])
    if len(outputs) > _MOST_OUTPUTS:
        say(f"and {len(outputs) - _MOST_OUTPUTS} more outputs; choose with --outputs", 1)
    return _placement(graph, inputs, outputs)


def _described(graph: Graph, name: str) -> str:
    output = graph.tensor(name)
    feed = Feed(output)
    is_placeholder = output.op.op_type.startswith("Placeholder")
    return (
        f"{feed.dtype or '?'} {format_shape(feed.shape) if is_placeholder else f'from {output.op.op_type}'}"
    )


def _placement(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> set[str]:
    """Prints the stages, and returns the unsupported ops that these outputs need."""
    store, missing = Store(), set[str]()
    try:
        program = lower(graph, store, [*map(graph.tensor, inputs)], [*map(graph.tensor, outputs)], [])
        missing = set(validate.unsupported(program))
        validate.raise_problems(program)
    except OpError as error:
        say(f"cannot run: {error}", 1)
        return missing
    for line in describe(Plan.of(program, store)).splitlines():
        say(line, 1)
    return missing


def _variables(files: ModelFiles, graph: Graph) -> None:
    specs = {spec.name: spec for spec in graph_variables(files.graph_def).values()}
    stored = open_checkpoint(files.checkpoint) if files.checkpoint else None
    trainable = trainable_cells(files, object_variables(files, graph, stored))
    count = sum(
        math.prod(dim or 0 for dim in spec.shape) for spec in specs.values() if spec.shape is not None
    )
    say()
    say(f"Variables: {len(specs)}, with {count:,} values" if specs else "Variables: none")
    columns(
        [name, spec.dtype, format_shape(spec.shape), "trainable" * (name in (trainable or ()))]
        for name, spec in specs.items()
    )


def _unsupported(graph: Graph, needed: set[str]) -> None:
    bodies = [graph._def.node, *(function.node_def for function in graph._functions.values())]
    counts = collections.Counter(node.op for nodes in bodies for node in nodes)
    missing = sorted(op for op in counts if op not in graph._functions and not is_supported(op))
    say()
    say("Unsupported ops" if missing else "Unsupported ops: none")
    columns(
        [op, f"x{counts[op]}", "needed" if op in needed else "not needed by the outputs above"]
        for op in missing
    )
