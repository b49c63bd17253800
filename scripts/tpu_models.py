"""Compiles whole models and train steps for TPU slices. `.ci/tpu` runs its two commands.

A model's folder has `inputs.npz` and a `case.json` that names its files, inputs and outputs.
"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import typer

app = typer.Typer(add_completion=False)
BATCH = 64  # a multiple of every slice's chips
SPLIT = ["tfx_taxi_estimator"]  # models that parse their inputs on the host, of which the rest must compile


@app.command()
def export(folder: Path, names: list[str]) -> None:
    """Save the tests' Keras models, each also as a train step that Keras wrote. It needs TensorFlow."""
    import tensorflow as tf

    import keras_models

    for name in names:
        keras, model, x, labels = keras_models.classifier(name)
        keras_models.export(keras, model, x, folder / name / "model")
        module = keras_models.train_step(keras, model, x)
        tf.saved_model.save(module, folder / name / "step", module.step)
        np.savez(folder / name / "batch.npz", x=x, labels=labels)


def sources(folder: Path) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """A name, something to compile, and the options for it."""
    import optax

    import jaxops

    if (folder / "batch.npz").exists():
        x, labels = np.load(folder / "batch.npz").values()

        def loss(outputs: Any, labels: Any) -> Any:
            return optax.softmax_cross_entropy_with_integer_labels(outputs["logits"], labels).mean()

        function = jaxops.convert(jaxops.load(folder / "model"), training=True)
        trainer = jaxops.train.Trainer(function, loss, optax.adam(0.01))
        yield f"{folder.name} Trainer", trainer, {"example": (x, labels), "batch": BATCH}
        yield f"{folder.name} Keras step", jaxops.load(folder / "step"), {}
    elif (folder / "case.json").exists():
        case = json.loads((folder / "case.json").read_text())
        if not case.get("jit") and folder.name not in SPLIT:
            return
        stored = np.load(folder / "inputs.npz")
        arrays = [stored[key] for key in sorted(stored, key=lambda key: (len(key), key))]
        arrays = [x.astype(object) if x.dtype.kind == "S" else x for x in arrays]
        model = jaxops.load(
            folder / case["path"], case["tags"], case["checkpoint"] and folder / case["checkpoint"]
        )
        if case["signature"]:
            yield (
                folder.name,
                model.signatures[case["signature"]],
                {"example": dict(zip(case["inputs"], arrays))},
            )
        else:
            function = jaxops.convert(model, inputs=case["inputs"], outputs=case["outputs"])
            yield folder.name, function, {"example": tuple(arrays)}


@app.command("compile")
def compile_all(slices: str, folders: list[Path]) -> None:
    """Fail unless everything compiles for each of these slices with no host transfer. It needs libtpu."""
    import jaxops.tpu

    verdicts = []
    for name, source, options in (found for folder in folders for found in sources(folder)):
        for tpu in slices.split(","):
            started = time.monotonic()
            try:
                report = jaxops.tpu.compile(source, tpu, **options)
                verdicts.append(not report.host_transfers and (name in SPLIT or not report.host_nodes))
                outcome = f"{report.memory / 2**20:.1f} MiB {report.collectives}" if verdicts[-1] else report
            except jaxops.errors.OpError as error:
                verdicts.append(False)
                outcome = f"FAILED {error}"
            print(f"{name:28} {tpu:10} {time.monotonic() - started:3.0f} s  {outcome}", flush=True)
    print(f"{sum(verdicts)} of {len(verdicts)} compile with no host transfer")
    raise typer.Exit(not verdicts or not all(verdicts))


if __name__ == "__main__":
    app()
