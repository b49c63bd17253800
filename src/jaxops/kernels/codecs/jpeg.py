"""JPEG, on Pillow's libjpeg-turbo, which is also TensorFlow's."""

import io
import struct
from typing import Any

import numpy as np

from jaxops import limits
from jaxops.kernels import require

_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_JFIF_END = 20  # where the segment that opens every file that we write ends


def header(data: bytes) -> Any:
    """A Pillow image whose size and components are known, and whose pixels are not yet read."""
    from PIL.JpegImagePlugin import JpegImageFile

    return JpegImageFile(io.BytesIO(data))


def _neighbours(plane: np.ndarray, axis: int) -> np.ndarray:
    """Twice as many samples along an axis, each three parts its own and one part the nearer neighbour."""
    plane = plane.swapaxes(0, axis)
    doubled = (3 * plane).repeat(2, 0)
    doubled[2::2] += plane[:-1]
    doubled[1:-1:2] += plane[1:]
    doubled[0] += plane[0]
    doubled[-1] += plane[-1]
    return doubled.swapaxes(0, axis)


def _smoothed(plane: np.ndarray, across: int, down: int) -> np.ndarray:
    """libjpeg's "fancy" upsampling, of a plane whose samples were only repeated."""
    small = plane[::down, ::across].astype(np.int16)
    if (across, down) == (1, 2):
        wide = _neighbours(small, 0)
        return (wide + np.resize(np.int16([1, 2]), (len(wide), 1)) >> 2)[: len(plane)]
    if across != 2 or down > 2 or small.shape[1] <= 2:
        return plane
    wide = _neighbours(_neighbours(small, 0) if down == 2 else small, 1)
    rounding = np.resize(np.int16([8, 7] if down == 2 else [1, 2]), wide.shape[1])
    return (wide + rounding >> 2 * down)[: plane.shape[0], : plane.shape[1]]


def _rgb(luma: np.ndarray, blue: np.ndarray, red: np.ndarray) -> np.ndarray:
    blue, red = blue.astype(np.int32) - 128, red.astype(np.int32) - 128
    pixels = np.empty((*luma.shape, 3), np.uint8)
    for channel, offset in enumerate([91881 * red, -22554 * blue - 46802 * red, 116130 * blue]):
        pixels[..., channel] = ((offset + 2**15 >> 16) + luma).clip(0, 255)
    return pixels


def decode(
    data: bytes,
    channels: int = 0,
    ratio: int = 1,
    fancy: bool = True,
    accurate: bool = False,
    recover: bool = False,
) -> np.ndarray:
    from PIL import Image

    require(channels in (0, 1, 3), f"a JPEG cannot be decoded to {channels} channels")
    require(ratio in (1, 2, 4, 8), f"ratio = {ratio} is none of 1, 2, 4 and 8")
    image = header(data)
    size = (-(-image.width // ratio), -(-image.height // ratio))
    limits.check_tensor_size(size, 16)
    # Pillow has the accurate transform with smooth upsampling, or the fast one without. TensorFlow's
    # default is the fast one with, so then the smoothing is done here.
    fast = not (accurate and (fancy or len({layer[1:3] for layer in image.layer}) == 1))

    def pixels(mode: str) -> np.ndarray:
        whole = data + b"\xff\xd9" * recover  # with an end marker, libjpeg leaves the rest grey
        decoded = Image.frombytes(mode, size, whole, "jpeg", mode, "", ratio, fast)
        return np.atleast_3d(np.asarray(decoded))

    if image.layers == 4:
        require(channels != 1, "a CMYK JPEG cannot be decoded to 1 channel")
        inks = pixels("CMYK").astype(np.uint16)
        inks = inks if "adobe" in image.info else 255 - inks
        return (inks[..., :3] * inks[..., 3:] // 255).astype(np.uint8)
    if (channels or image.layers) == 1:
        return pixels("L")
    widest, tallest = (max(layer[axis] for layer in image.layer) for axis in (1, 2))
    factors = [(widest // layer[1], tallest // layer[2]) for layer in image.layer]
    if ratio > 1:  # the transform itself then doubles a plane that is halved both ways
        factors = [(x // 2, y // 2) if x % 2 == y % 2 == 0 else (x, y) for x, y in factors]
    if (
        not (fast and fancy)
        or ratio == 8
        or set(factors) == {(1, 1)}
        or image.info.get("adobe_transform") == 0
    ):
        return pixels("RGB")
    planes = pixels("YCbCr")
    return _rgb(*(_smoothed(planes[..., at], *factor) for at, factor in enumerate(factors)))


def encode(
    pixels: np.ndarray,
    quality: int,
    progressive: bool = False,
    optimize: bool = False,
    downsample: bool = True,
    density: tuple[int, int, int] = (1, 300, 300),
    xmp: bytes = b"",
) -> bytes:
    """`density` is the unit, 1 for inches or 2 for centimetres, then the pixels to it across and down."""
    from PIL import Image

    require(
        pixels.ndim == 3 and pixels.shape[2] in (1, 3) and pixels.size,
        f"shape {list(pixels.shape)} is no JPEG",
    )
    require(0 <= quality <= 100, f"quality = {quality} is not in [0, 100]")
    require(len(_XMP + xmp) < 2**16 - 2, "xmp_metadata does not fit in a JPEG segment")
    grey, file = pixels.shape[2] == 1, io.BytesIO()
    Image.fromarray(pixels[..., 0] if grey else pixels).save(
        file,
        "JPEG",
        quality=max(quality, 1),
        progressive=progressive,
        optimize=optimize,
        subsampling=2 * (downsample and not grey),
    )
    data, (unit, across, down) = file.getvalue(), density
    jfif = data[:13] + struct.pack(">BHH", unit, across & 0xFFFF, down & 0xFFFF) + data[18:_JFIF_END]
    metadata = struct.pack(">HH", 0xFFE1, 2 + len(_XMP + xmp)) + _XMP + xmp if xmp else b""
    return jfif + metadata + data[_JFIF_END:]
