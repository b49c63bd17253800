"""The passes in order: from a graph, its feeds and its fetches to a program that is ready to run."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence

from jaxops import ir
from jaxops.graph import Graph, Op, Output
from jaxops.ir import Kind, Node, Program
from jaxops.ir.analysis import analyse
from jaxops.ir.effects import order_effects
from jaxops.kernels.store import Store
from jaxops.passes import validate
from jaxops.passes.autodiff.gradients import expand_gradients
from jaxops.passes.autodiff.shielding import shield_custom_gradients
from jaxops.passes.control.inline import inline_calls
from jaxops.passes.control.v1_conds import rewrite_switches
from jaxops.passes.control.v1_loops import Irregular, rewrite_loops
from jaxops.passes.prune import prune
from jaxops.passes.read import Reader
from jaxops.passes.rewrites.accumulators import share_unchanging_reads
from jaxops.passes.rewrites.argument_copies import drop_argument_copies
from jaxops.passes.rewrites.callbacks import use_callbacks
from jaxops.passes.rewrites.constants import sink_constants
from jaxops.passes.rewrites.device_forms import use_device_forms
from jaxops.passes.rewrites.lookups import drop_needless_uniques
from jaxops.passes.rewrites.mixed_precision import use_bfloat16
from jaxops.passes.rewrites.old_handles import mark_old_handles
from jaxops.passes.rewrites.parsed_rows import parse_rows_densely
from jaxops.passes.rewrites.repeats import merge_repeats
from jaxops.passes.rewrites.replace import Part, swap_parts
from jaxops.passes.rewrites.slice_sums import join_slice_gradients
from jaxops.passes.rewrites.small import rewrite
from jaxops.passes.tpu.clusters import drop_ordinals, extract_clusters
from jaxops.passes.tpu.collectives import join_collectives


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """Lowering and tracing make many objects and free none, so collections only make them superlinear."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # or this might follow the `enable` of the thread that had turned it off
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def lower(
    graph: Graph,
    store: Store,
    feeds: Sequence[Output],
    fetches: Sequence[Output],
    targets: Sequence[Op],
    known_feeds: Sequence[bool] = (),
    pure: bool = False,
    pad: bool = True,
    precision: str | None = None,
    swaps: Mapping[str, Callable[[Part], None]] | None = None,
    *,
    logging: bool | None = None,
    merge: bool = True,
    as_callable: Callable[..., Callable[..., object]],
) -> Program:
    """The program may hold nodes that cannot run; `validate.raise_problems` reports them.

    pure: it will be traced whole, and perhaps differentiated.
    pad: let sizes depend on data, and make the rewrites that put JAX code in a node's place.
    swaps: what to do with the parts that a name scope or a function makes.
    logging: unless it is None, calls of Python become callbacks, and so does logging, which False drops.
    merge: compute once what the graph computes several times.
    as_callable: makes the program of a function attribute into what its kernel calls.
    """
    with without_gc():
        differentiated = pure or graph._has_gradients
        wrap = functools.partial(as_callable, store=store, library=graph._functions)
        precision = precision or store.precision
        for_gradient = functools.partial(_for_gradient, store, logging, precision) if differentiated else None
        reader = Reader(graph, _structured, wrap, for_gradient, store.fallback)
        program = _structured(reader.main(feeds, fetches, targets))
        if swaps:
            prune(program)  # or what a loop saves for a gradient would count among a part's outputs
        for key, swap in (swaps or {}).items():
            swap_parts(program, key, reader.call_sites, swap)
        if logging is not None:
            use_callbacks(program, store, logging)
        join_collectives(program)
        mark_old_handles(program)
        rewrite(program, store, after_host_ops=pure)
        prune(program)
        if share_unchanging_reads(program):
            prune(program)
        if not differentiated and sink_constants(program):
            prune(program)
        if pad:
            join_slice_gradients(program)
            drop_needless_uniques(program)
        if pad and not differentiated:
            parse_rows_densely(program)
        if pad and merge and not differentiated:
            drop_argument_copies(program)
            merge_repeats(program)
        use_bfloat16(program, precision)
        if differentiated:
            shield_custom_gradients(program)
        if graph._has_gradients:
            expand_gradients(program)
        if pad:
            use_device_forms(program, after_host_ops=pure)
        order_effects(program)
        analyse(program, known_feeds)
        return program


def _for_gradient(store: Store, logging: bool | None, precision: str | None, program: Program) -> Program:
    """A custom gradient's function, ready to run."""
    if logging is not None:
        use_callbacks(program, store, logging)
    prune(program)
    use_bfloat16(program, precision)
    shield_custom_gradients(program)
    order_effects(program)
    analyse(program, [])
    validate.raise_problems(program)
    return program


def _structured(program: Program) -> Program:
    """A program as it was read, with its TensorFlow 1 control flow rewritten and its calls inlined."""
    nodes = ir.ancestors(program.roots(), cyclic=True)
    drop_ordinals(nodes)
    validate.check_wiring(nodes)
    if extract_clusters(program, nodes, _regular):
        return _regular(program)
    return _regular(program, nodes)


def _regular(program: Program, nodes: list[Node] | None = None) -> Program:
    nodes = nodes or ir.ancestors(program.roots(), cyclic=True)
    if not any(node.kind is Kind.FLOW for node in nodes):
        return inline_calls(program.sort())
    program.nodes = [node for node in nodes if node.kind is not Kind.ARG]
    original = ir.duplicate_program(program)
    try:
        rewrite_loops(program, nodes, _without_switches)
        return _without_switches(program)
    except Irregular:
        if any(node.problem for node in nodes):
            return original
        args = [ir.argument_for((arg, 0)) for arg in original.args]
        types = [ir.dtype_of(ref) for ref in original.results]
        name = next(node.name for node in original.nodes if node.kind is Kind.FLOW)
        flow = Node(name, "Dataflow", Kind.DATAFLOW, types, [(arg, 0) for arg in args])
        flow.bodies, flow.effectful = [original], any(node.effectful for node in original.nodes)
        return Program(args, [(flow, index) for index in range(len(types))], [flow], [flow])


def _without_switches(program: Program) -> Program:
    return _inline_everywhere(rewrite_switches(program))


def _inline_everywhere(program: Program) -> Program:
    """Calls stay whole while Switch and Merge are rewritten, so the new branches still hold some."""
    for node in program.nodes:
        if node.kind is Kind.BRANCH and not node.attrs:
            for body in node.bodies:
                _inline_everywhere(body)
    return inline_calls(program)
