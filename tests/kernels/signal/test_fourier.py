import jax
import numpy as np
import pytest
import tensorflow as tf

from jaxops.kernels.signal.fourier import by_products

from oracle import assert_same, floats, row, table

Z = floats(2, 3, 4, 5, dtype=np.complex64)
X = floats(2, 3, 4, 5)
COMPLEX = [f"{way}FFT{rank}" for way in ("", "I") for rank in ("", "2D", "3D")]

test_complex = table(
    *(row(op, input=Z).grad() for op in COMPLEX),
    *(row(f"Batch{op}", input=Z).like(getattr(tf.signal, op.lower())) for op in COMPLEX),
    row("FFT", input=np.complex128(Z)).grad(),
    row("FFT", input=Z[..., :0]),
    row("FFT2D", input=Z[0, 0, 0]).fails(),
)

test_real = table(
    row("RFFT", input=X, fft_length=[5]).grad(),
    row("RFFT", input=X, fft_length=[4]),
    row("RFFT", input=X[:0], fft_length=[4]),
    row("RFFT", input=X, fft_length=[6]).fails(),
    row("RFFT2D", input=np.float64(X), fft_length=[4, 5], Tcomplex=np.complex128).grad(),
    row("RFFT3D", input=X, fft_length=[2, 3, 4]),
    row("IRFFT", input=Z, fft_length=[8]).grad(),
    row("IRFFT", input=Z, fft_length=[5]),
    row("IRFFT", input=Z, fft_length=[10]).fails(),
    row("IRFFT2D", input=Z, fft_length=[4, 9]).grad(),
    row("IRFFT3D", input=np.complex128(Z), fft_length=[2, 3, 6], Treal=np.float64),
)


def _padded(x, rows):
    return tf.pad(x, [[0, 0], [0, 0], [0, rows], [0, 0]])


test_any_axes = table(
    row("FFTND", input=Z, fft_length=[6, 3], axes=[-2, -1])
    .like(lambda z, *_: tf.signal.fft2d(_padded(z, 2)[..., :3]))
    .grad(),
    row("IFFTND", input=Z, fft_length=Z.shape, axes=[0, 1, 2, 3]).like(
        lambda z, *_: tf.transpose(tf.signal.ifft(tf.transpose(tf.signal.ifft3d(z))))
    ),
    row("RFFTND", input=X, fft_length=[4], axes=[0]).like(
        lambda x, n, _: tf.transpose(tf.signal.rfft(tf.transpose(x), [4]))
    ),
    row("IRFFTND", input=Z, fft_length=np.int32([]), axes=[2, 3]).like(lambda z, *_: tf.signal.irfft2d(z)),
)


@pytest.mark.parametrize(
    ("kind", "lengths"),
    [("fft", (3, 300)), ("ifft", (3, 131)), ("rfft", (3, 8)), ("irfft", (3, 8)), ("irfft", (3, 9))],
)
def test_the_tpus_64_bit_transform(kind, lengths):
    shape = (2, lengths[0], lengths[1] // 2 + 1 if kind == "irfft" else lengths[1])
    x = floats(*shape, dtype=np.float64 if kind == "rfft" else np.complex128)
    with jax.enable_x64(True):
        got = jax.jit(lambda x: by_products(x, kind, lengths, (1, 2)))(x)
    assert_same(got, getattr(np.fft, f"{kind}n")(x, lengths, (1, 2)))
