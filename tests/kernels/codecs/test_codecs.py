import io
import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from jaxops import errors, raw_ops
from jaxops.kernels.codecs import jpeg_planes

from oracle import floats, ints, row, table


def pixels(*shape, dtype=np.uint8, seed=0):
    return ints(*shape, dtype=dtype, high=np.iinfo(dtype).max + 1, seed=seed)


def saved(kind, mode="RGB", frames=1, **options):
    images = [Image.fromarray(pixels(37, 21, 4, seed=seed)) for seed in range(frames)]
    first, *rest = (
        image.convert("RGB").quantize(4) if mode == "P" else image.convert(mode) for image in images
    )
    first.save(
        file := io.BytesIO(), kind, **options, **({"save_all": True, "append_images": rest} if rest else {})
    )
    return file.getvalue()


JPEG, GIF = saved("JPEG"), saved("GIF", "P", 3, transparency=1, disposal=2)
DEEP = tf.io.encode_png(tf.constant(pixels(4, 5, 3, dtype=np.uint16))).numpy()
WAV = tf.audio.encode_wav(floats(6, 2), 8000).numpy()
SRGB = PngImagePlugin.PngInfo()
SRGB.add(b"sRGB", b"\0")

test_jpeg = table(
    row("DecodeJpeg", contents=JPEG),
    row("DecodeJpeg", contents=JPEG, fancy_upscaling=False),
    row("DecodeJpeg", contents=JPEG, dct_method="INTEGER_ACCURATE"),
    row("DecodeJpeg", contents=JPEG, ratio=2, channels=1),
    row("DecodeJpeg", contents=saved("JPEG", subsampling=1, progressive=True), ratio=2),
    row("DecodeJpeg", contents=saved("JPEG", "L"), channels=3),
    row("DecodeJpeg", contents=saved("JPEG", "CMYK", subsampling=2)),
    row("DecodeJpeg", contents=saved("JPEG", "L")[:-150], acceptable_fraction=0.3),
    row("DecodeJpeg", contents=JPEG[:-150]).fails(),
    row("DecodeJpeg", contents=saved("PNG")),
    row("DecodeJpeg", contents=GIF).fails(),
    row("DecodeAndCropJpeg", contents=JPEG, crop_window=[3, 7, 20, 5]),
    row("DecodeAndCropJpeg", contents=JPEG, crop_window=[3, 16, 20, 5]),
    row("DecodeAndCropJpeg", contents=JPEG, crop_window=[3, 7, 40, 5]).fails(),
    row("ExtractJpegShape", contents=JPEG, output_type=tf.int64),
    row("EncodeJpeg", image=pixels(9, 20, 3)),
    row(
        "EncodeJpeg",
        image=pixels(9, 20, 3),
        quality=30,
        progressive=True,
        chroma_downsampling=False,
        xmp_metadata="<x/>",
    ),
    row(
        "EncodeJpeg",
        image=pixels(9, 20, 1),
        format="grayscale",
        optimize_size=True,
        density_unit="cm",
        x_density=5,
    ),
    row("EncodeJpeg", image=pixels(9, 20, 1), format="rgb").fails(),
    row("EncodeJpegVariableQuality", images=pixels(9, 20, 3), quality=0),
)


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("ending", [b"\xff\xd9", b"stray bytes\xff\xd9"])
def test_windows_of_a_jpeg(subsampling, ending):
    file, random = io.BytesIO(), np.random.default_rng(0)
    Image.fromarray(pixels(70, 75, 3)).save(file, "JPEG", subsampling=subsampling)
    for number in range(60):
        ratio, method = 1 + (number % 5 == 0), "INTEGER_ACCURATE" * (number % 3 == 0 and len(ending) == 2)
        top, left = random.integers(30), random.choice([0, 1, 16, 17, 21])
        window = [top, left, random.integers(1, 6), random.choice([1, 2, 3, 4, 15, 16])]
        given = {"contents": file.getvalue()[:-2] + ending, "ratio": ratio, "dct_method": method}
        want = tf.raw_ops.DecodeAndCropJpeg(crop_window=np.int32(window), **given)
        np.testing.assert_array_equal(raw_ops.DecodeAndCropJpeg(crop_window=np.int32(window), **given), want)


@pytest.mark.parametrize("settings", [{}, {"optimize": True}, {"optimize": True, "subsampling": 1}])
def test_a_window_that_ends_inside_a_jpeg_is_decoded_once(settings, monkeypatch):
    monkeypatch.setattr(jpeg_planes, "side", None)
    for quality in (30, 75, 95):
        file, image = io.BytesIO(), pixels(50, 150, 3)
        image[:32, :32] = 90  # so that its own tables have codes for a flat block
        Image.fromarray(image).save(file, "JPEG", quality=quality, **settings)
        for right in range(6, 150, 10):
            given = {"contents": file.getvalue(), "crop_window": np.int32([0, 1, 50 - right % 40, right - 1])}
            np.testing.assert_array_equal(
                raw_ops.DecodeAndCropJpeg(**given), tf.raw_ops.DecodeAndCropJpeg(**given)
            )


def test_every_window_across_a_narrow_jpeg():
    file = io.BytesIO()
    Image.fromarray(pixels(5, 10, 3)).save(file, "JPEG")
    for left, right in itertools.combinations(range(11), 2):
        given = {"contents": file.getvalue(), "crop_window": np.int32([0, left, 5, right - left])}
        np.testing.assert_array_equal(
            raw_ops.DecodeAndCropJpeg(**given), tf.raw_ops.DecodeAndCropJpeg(**given)
        )


def test_a_jpeg_that_is_cut_short_can_be_recovered():
    whole, found = (
        raw_ops.DecodeJpeg(contents=data, try_recover_truncated=True) for data in (JPEG, JPEG[:-150])
    )
    assert found.shape == whole.shape
    np.testing.assert_array_equal(found[:15], whole[:15])


test_other_images = table(
    row("DecodePng", contents=DEEP, dtype=tf.uint16, channels=4),
    row("DecodePng", contents=DEEP, channels=1),
    row("DecodePng", contents=saved("PNG", "P", transparency=1, bits=2)),
    row("DecodePng", contents=saved("PNG", "1"), channels=3, dtype=tf.uint16),
    row("DecodePng", contents=saved("PNG", "LA")),
    row("DecodePng", contents=saved("PNG", "RGBA", pnginfo=SRGB), channels=1),
    row("DecodePng", contents=DEEP[:-30]).fails(),
    row("EncodePng", image=pixels(2, 7, 5, 2) // 64),
    row("EncodePng", image=pixels(60, 50, 3, dtype=np.uint16), compression=9),
    row("DecodeGif", contents=GIF),
    row("DecodeGif", contents=JPEG),
    row("DecodeBmp", contents=saved("BMP"), channels=4),
    row("DecodeBmp", contents=JPEG).fails(),
    row("DecodeWebP", contents=saved("WEBP")),
    row("DecodeWebP", contents=saved("WEBP", "RGBA", 2, lossless=True)),
    row("DecodeImage", contents=GIF, expand_animations=False, dtype=tf.uint16),
    row("DecodeImage", contents=DEEP, dtype=tf.float32),
    row("DecodeImage", contents=b"").fails(),
)

test_wav = table(
    row("EncodeWav", audio=np.float32([[0.5 / 2**15, -1.5 / 2**15], [2, -2]]), sample_rate=44100),
    row("EncodeWav", audio=floats(3, 1), sample_rate=0).fails(),
    row("DecodeWav", contents=WAV),
    row("DecodeWav", contents=WAV, desired_channels=3, desired_samples=8),
    row("DecodeWav", contents=WAV[:36] + b"LIST\2\0\0\0ab" + WAV[36:], desired_channels=1, desired_samples=2),
    row("DecodeWav", contents=WAV[:-2]).fails(),
    row("DecodeWav", contents=WAV[:34] + b"\x08" + WAV[35:]).fails(),
)


@pytest.mark.parametrize(
    "data", [JPEG, GIF, DEEP, saved("BMP"), saved("WEBP"), WAV], ids=lambda data: repr(data[:4])
)
@given(place=st.integers(0, 700), patch=st.binary(max_size=2), cut=st.booleans())
def test_a_damaged_file_is_decoded_or_refused(data, place, patch, cut):
    place %= len(data)
    damaged = data[:place] + patch + (b"" if cut else data[place + len(patch) :])
    try:
        decoded = (
            raw_ops.DecodeWav(contents=damaged)[0] if data is WAV else raw_ops.DecodeImage(contents=damaged)
        )
    except (errors.InvalidArgumentError, errors.ResourceExhaustedError):
        return
    assert decoded.ndim >= 2
