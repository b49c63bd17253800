"""Replays the sessions that scripts/record_trees.py recorded from TensorFlow 2.8.4."""

import base64
import json
import lzma
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxops
from jaxops.kernels.trees.tree import new_message
from jaxops.schema import opdefs

from op_coverage import compared_with

RECORDED = Path(os.environ.get("JAXOPS_RECORDED_TREES", Path(__file__).parent / "recorded"))


def cases(name):
    with lzma.open(RECORDED / f"{name}.jsonl.xz") as lines:
        return [pytest.param(case, id=case["name"]) for case in map(json.loads, lines)]


def session_of(case):
    return jaxops.Session(jaxops.load_graph(base64.b64decode(case["graph"])))


@pytest.mark.parametrize("case", cases("ops"))
def test_ops_give_tensorflows_results_and_errors(case, decoded):
    with session_of(case) as session, compared_with("tensorflow"):
        for number, step in enumerate(case["steps"]):
            feeds = {name: decoded(value) for name, value in step["feeds"].items()}
            if "error" in step:
                with pytest.raises(getattr(jaxops.errors, step["error"])) as raised:
                    session.run(step["fetches"], feeds)
                assert raised.value.__cause__ is None, "the kernel failed by accident"
                continue
            for name, got, wanted in zip(
                step["fetches"], session.run(step["fetches"], feeds), step["results"]
            ):
                if wanted is not None:
                    got, wanted = np.asarray(got, object if isinstance(got, bytes) else None), decoded(wanted)
                    np.testing.assert_array_equal(got, wanted, f"step {number}, {name}", strict=True)


def test_every_op_is_recorded():
    graphs = [jaxops.load_graph(base64.b64decode(case.values[0]["graph"])) for case in cases("ops")]
    recorded = {node.op for graph in graphs for node in graph._def.node}
    assert {op for op in opdefs.names() if "BoostedTrees" in op} <= recorded


@pytest.mark.parametrize("case", cases("control"))
def test_a_prediction_in_a_branch_in_a_loop_runs_and_converts(case, decoded):
    create, predict = ({name: decoded(x) for name, x in step["feeds"].items()} for step in case["steps"])
    outputs, wanted = case["steps"][1]["fetches"], decoded(case["steps"][1]["results"][0])
    with session_of(case) as session, compared_with("tensorflow"):
        session.run(case["steps"][0]["fetches"], create)
        np.testing.assert_array_equal(session.run(outputs, predict)[0], wanted)
        f = jaxops.convert(session, inputs=[*predict], outputs=outputs)
    np.testing.assert_array_equal(jax.jit(f)(f.state, *predict.values())[0][0], wanted)


def leaves(message):
    for field, value in message.ListFields():
        for item in value if hasattr(value, "append") else [value]:
            yield from [(field.name, 0), *leaves(item)] if field.message_type else [(field.name, item)]


@pytest.mark.parametrize("case", cases("training"))
def test_an_estimators_train_op_grows_the_same_ensemble(case, decoded):
    with session_of(case) as session, compared_with("tensorflow"):
        *_, (loss,), (stamp, serialized) = [session.run(step["fetches"]) for step in case["steps"]]
    wanted_loss, wanted_stamp, wanted = (decoded(x) for step in case["steps"][-2:] for x in step["results"])
    assert loss == pytest.approx(wanted_loss, 1e-5) and stamp == wanted_stamp
    got, wanted = (new_message("TreeEnsemble").FromString(data) for data in (serialized, wanted.item()))
    assert len(wanted.trees) > 2
    assert [*leaves(got)] == [(name, pytest.approx(value, 1e-4, 1e-6)) for name, value in leaves(wanted)]
