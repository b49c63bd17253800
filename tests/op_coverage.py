"""A pytest plugin that notes what the passing tests show about each op. docs/ops.md is made from its notes.

A run of all tests fails if a kernel was run by none. With `--write-coverage` it also rewrites the data of
`jaxops ops` and docs/ops.md. `--export-programs FOLDER` writes the same data there for any choice of tests,
with the programs that scripts/tpu_sweep_compile.py compiles.

| Note | The op |
|---|---|
| `read` | stood in a graph that a pass rewrote, so its kernel never ran |
| `raises` | ran, and it or its step raised |
| `test` | ran and gave results |
| `tensorflow`, `equivalent` | did so in a block that compared results, and that ended well |
| `gradient` | was on the path of a gradient that was compared |
| `differentiates`, `flat` | has an example with a gradient that is finite and not zero, or has none |
| `padded` | gave the same results on padded arrays |
"""

import collections
import contextlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Only these folders give examples, so that a run of them alone chooses the same programs as a whole run.
EXAMPLES = ("tests/kernels/", "tests/interpreter/", "tests/passes/")

_found = collections.defaultdict(set)
_programs = {}  # by op
_blocks = [collections.defaultdict(set)]  # the notes of the test, and of each open block in it
_examples = None  # those of the current test, while they are wanted
_has_failed = False


def _note(op, note):
    _blocks[-1][op].add(note)


@contextlib.contextmanager
def _block(renamed):
    """Collects notes apart, and passes on what `renamed` makes of each op's."""
    _blocks.append(own := collections.defaultdict(set))
    ended_well = False
    try:
        yield
        ended_well = True
    finally:
        del _blocks[next(at for at, block in enumerate(_blocks) if block is own)]
        for op, notes in list(own.items()):
            _blocks[-1][op] |= renamed(notes) if ended_well else _as_error(notes)


def _as_error(notes):
    return {"raises"} if notes & {"raises", "test"} else {"read"}


def expecting_error():
    """For a step that is meant to raise: nothing in it counts as a result."""
    return _block(_as_error)


@contextlib.contextmanager
def compared_with(reference, gradients=False):
    """`tensorflow` or `equivalent`, for the ops that give results inside."""

    def renamed(notes):
        on_path = {"gradient"} if gradients and "on path" in notes else set()
        return notes | {reference} | on_path if "test" in notes else notes

    with _block(renamed):
        yield


def passed(check, ops):
    for op in ops:
        _note(op, check)


def pytest_addoption(parser):
    parser.addoption("--write-coverage", action="store_true")
    parser.addoption("--export-programs", type=Path, metavar="FOLDER")


@pytest.fixture(autouse=True, scope="session")
def _watch_ops():
    from jaxops.executor import call_list
    from jaxops.kernels.binder import Call
    from jaxops.passes.read import Reader

    import op_programs

    def invoke(call, context, inputs, *args, original=Call.__call__, **options):
        examples = _examples
        example = examples is not None and op_programs.example_of(call, inputs, examples)
        try:
            results = original(call, context, inputs, *args, **options)
        except BaseException:
            _note(call.kernel.op, "raises")
            raise
        _note(call.kernel.op, "test")
        if op_programs.carries_gradient(results):
            _note(call.kernel.op, "on path")
        if example:
            examples[call.kernel.op].append(example)
        return results

    def direct(node, constants, context, original=call_list._direct):
        """A host stage calls most kernels past `Call.__call__`."""

        def noted(values):
            try:
                results = call(values)
            except BaseException:
                _note(node.call.kernel.op, "raises")
                raise
            _note(node.call.kernel.op, "test")
            return results

        return (call := original(node, constants, context)) and noted

    def implement(reader, node, spec, original=Reader._implement):
        original(reader, node, spec)
        if node.call is None:  # the interpreter itself runs branches, loops and calls
            _note(node.op, "test")
        elif node.op.startswith(("TPU", "Xla", "Collective", "Nccl")):
            _note(node.op, "read")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Call, "__call__", invoke)
        patch.setattr(call_list, "_direct", direct)
        patch.setattr(Reader, "_implement", implement)
        yield


def pytest_runtest_logreport(report):
    global _has_failed
    _has_failed |= not report.passed


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    global _examples, _has_failed
    option = item.config.option
    wanted = (option.write_coverage or option.export_programs) and item.nodeid.startswith(EXAMPLES)
    _blocks[0].clear()
    _examples, _has_failed = collections.defaultdict(list) if wanted else None, False
    result = yield
    examples, _examples = _examples, None
    if not _has_failed:
        for op, notes in list(_blocks[0].items()):
            _found[op] |= notes - {"on path"}
        if examples:
            import op_programs

            op_programs.examine(examples, item.nodeid, _found, _programs, option.export_programs)
    return result


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    output = getattr(node, "workeroutput", {})
    for op, notes in output.get("ops", {}).items():
        _found[op].update(notes)
    for op, program in output.get("programs", {}).items():
        _programs[op] = min(program, _programs.get(op, program))


def _table():
    """A line for each op: its notes, and the fingerprint of its TPU program or `no: ` and the reason."""
    return "".join(
        f"{op}\t{' '.join(sorted(notes))}\t{_programs[op][-1] if op in _programs else ''}\n"
        for op, notes in sorted(_found.items())
    )


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workeroutput"):
        config.workeroutput.update(ops={op: list(notes) for op, notes in _found.items()}, programs=_programs)
        return
    if folder := config.option.export_programs:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".checks.tsv").write_text(_table())
    narrowed = config.option.keyword or config.option.collectonly or config.getoption("lf", False)
    stopped = session.exitstatus and not config.option.write_coverage
    if narrowed or stopped or [Path(arg).resolve() for arg in config.args] != [ROOT / "tests"]:
        return
    from jaxops.cli import catalogue

    implemented = [entry.op for entry in catalogue.entries() if entry.runs in ("device", "host")]
    if untested := [op for op in implemented if not _found.get(op)]:
        print(f"\nNo test runs these ops: {' '.join(untested)}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    if config.option.write_coverage:
        for op in _found.keys() - set(implemented):
            del _found[op]
        (ROOT / "src/jaxops/schema/data/checks.tsv").write_text(_table())
        (ROOT / "docs/ops.md").write_text(catalogue.page())
