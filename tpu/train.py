"""Data-parallel training that resumes after preemption. Run it on every host of a slice, or on a laptop.

It teaches the demo's model a spiral that is wound more tightly than the one it knows.
"""

from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer

import jaxops

MODEL = Path(__file__).resolve().parents[1] / "demo" / "model"


def spiral(step: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A batch follows from its step, so a resumed run sees what an unbroken one would."""
    generator = np.random.default_rng(step)
    arms, radius = generator.integers(3, size=size, dtype=np.int32), generator.uniform(0.1, 1, size)
    angle = 2 * np.pi * arms / 3 + 6 * radius
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1).astype(np.float32), arms


def loss(outputs: dict[str, Any], arms: Any) -> Any:
    return -jnp.log(jnp.take_along_axis(outputs["probabilities"], arms[:, None], 1) + 1e-9).mean()


def main(
    checkpoints: Annotated[
        str, typer.Argument(help="A folder that every host sees, such as gs://bucket/run.")
    ],
    steps: int = 1000,
    batch: Annotated[int, typer.Option(help="Over all hosts.")] = 1024,
    every: Annotated[int, typer.Option(help="Steps between checkpoints.")] = 200,
    shard: Annotated[bool, typer.Option(help="Shard the weights and the optimiser's state too.")] = False,
    hosts: Annotated[bool, typer.Option(help="Join the other hosts of a Cloud TPU slice.")] = False,
) -> None:
    if hosts:
        jax.distributed.initialize()

    def own_part(step: int) -> Any:
        return tuple(np.split(part, jax.process_count())[jax.process_index()] for part in spiral(step, batch))

    f = jaxops.convert(jaxops.load(MODEL), mesh="data", sharding="full" if shard else None)
    trainer = jaxops.train.Trainer(f, loss, optax.adam(0.03))
    losses = trainer.fit(own_part, steps, checkpoints=checkpoints, every=every)
    if jax.process_index() == 0:
        last = f", loss {losses[-1]:.5f}" if len(losses) else ""
        print(f"steps {trainer.steps - len(losses)} to {trainer.steps} on {jax.device_count()} devices{last}")


if __name__ == "__main__":
    typer.run(main)
