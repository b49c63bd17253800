"""Checks that the attached accelerator gives the CPU's answers. It exits with 1 if any differs."""

import sys
from typing import Any

import jax
import numpy as np
import optax
from train import MODEL, loss, spiral

import jaxops
from jaxops import raw_ops as ops

IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 4)).astype(np.float32)
MATRIX = IMAGES.reshape(16, 32)
SAME = {"strides": [1, 1, 1, 1], "padding": "SAME"}


def serving() -> Any:
    return jaxops.load(MODEL).default_signature()(points=spiral(0, 64)[0])


def convolutions() -> Any:
    return [
        ops.Conv2D(input=IMAGES, filter=IMAGES[:, :2, :4], **SAME),
        ops.DepthwiseConv2dNative(input=IMAGES, filter=IMAGES[:, :2, :4], **SAME),
        ops.MaxPool(input=IMAGES, ksize=[1, 2, 2, 1], **SAME),
    ]


def linear_algebra() -> Any:
    gram = ops.MatMul(a=MATRIX, b=MATRIX, transpose_b=True)
    return gram, ops.Cholesky(input=gram), ops.Svd(input=MATRIX).s, ops.FFT(input=MATRIX.astype(np.complex64))


def integers() -> Any:
    large = (MATRIX * 2**30).astype(np.int64)
    with jax.enable_x64(True):
        return jax.jit(lambda x: (ops.MatMul(a=x, b=x.T), ops.FloorMod(x=x, y=np.int64(1_000_003))))(large)


def random_bits() -> Any:
    return jax.jit(lambda seed: ops.StatelessRandomUniformFullInt(shape=[99], seed=seed, dtype=np.uint32))(
        np.int32([1, 2])
    )


def training(**placement: Any) -> Any:
    trainer = jaxops.train.Trainer(jaxops.convert(jaxops.load(MODEL)), loss, optax.sgd(0.01), **placement)
    return trainer.fit(lambda step: spiral(step, 8 * jax.local_device_count()), 5, progress=False)


def main() -> None:
    print(f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind} on host {jax.process_index()}")
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), ("data",))
    checks = {f.__name__: (f, f) for f in (serving, convolutions, linear_algebra, integers, random_bits)}
    checks["data_parallel"] = lambda: training(mesh=mesh), training
    checks["fully_sharded"] = lambda: training(mesh=mesh, sharding="full"), training
    failed = False
    for name, (tested, reference) in checks.items():
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            wanted = jax.tree.leaves(jax.device_get(reference()))
        try:
            for got, want in zip(jax.tree.leaves(jax.device_get(tested())), wanted, strict=True):
                if want.dtype.kind in "iu":
                    np.testing.assert_array_equal(got, want)
                else:
                    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
            print(f"ok      {name}")
        except Exception as error:
            print(f"FAILED  {name}: {error}")
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
