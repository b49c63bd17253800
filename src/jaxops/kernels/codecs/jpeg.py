"""JPEG, on Pillow's libjpeg-turbo, which is also TensorFlow's."""

import io
import struct
from typing import Any, NamedTuple

import numpy as np

from jaxops import limits
from jaxops.kernels import require

_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_JFIF_END = 20  # where the segment that opens every file that we write ends


class Options(NamedTuple):
    ratio: int = 1
    fancy: bool = True
    accurate: bool = False
    recover: bool = False
    fraction: float = 1  # of the rows, the least that a file that is cut short must hold
    window: list[int] | None = None  # top, left, height and width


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
        return (wide + np.resize(np.array([1, 2], np.int16), len(wide))[:, None] >> 2)[: len(plane)]
    if across != 2 or down > 2 or small.shape[1] <= 2:
        return plane
    wide = _neighbours(_neighbours(small, 0) if down == 2 else small, 1)
    rounding = np.resize(np.array([8, 7] if down == 2 else [1, 2], np.int16), wide.shape[1])
    return (wide + rounding >> 2 * down)[: plane.shape[0], : plane.shape[1]]


def _rgb(luma: np.ndarray, blue: np.ndarray, red: np.ndarray) -> np.ndarray:
    blue, red = blue.astype(np.int32) - 128, red.astype(np.int32) - 128
    pixels = np.empty((*luma.shape, 3), np.uint8)
    for channel, offset in enumerate([91881 * red, -22554 * blue - 46802 * red, 116130 * blue]):
        pixels[..., channel] = ((offset + 2**15 >> 16) + luma).clip(0, 255)
    return pixels


def _pixels(
    data: bytes, mode: str, size: tuple[int, int], fast: bool, options: Options
) -> tuple[np.ndarray, int]:
    """The image, and how many of its rows the file holds."""
    from PIL import Image

    whole = data + b"\xff\xd9" * options.recover  # given an end marker, libjpeg makes up the rest
    attempts = []
    for background in 0, 255:  # the rows that were decoded are those that come out the same
        image = Image.new(mode, size, (background,) * Image.getmodebands(mode))
        try:
            image.frombytes(whole, "jpeg", mode, "", options.ratio, fast)
            return np.atleast_3d(np.asarray(image)), size[1]
        except ValueError as error:
            if "not enough" not in str(error):
                raise
        attempts.append(np.atleast_3d(np.asarray(image)))
    rows = int((attempts[0] == attempts[1]).all((1, 2)).sum())
    require(
        rows >= min(options.fraction, 1) * size[1], f"the JPEG is cut short after {rows} of {size[1]} rows"
    )
    return attempts[0], rows


def _sampling(image: Any, ratio: int) -> list[tuple[int, int]]:
    """How many times each plane must be widened and heightened."""
    widest, tallest = (max(layer[axis] for layer in image.layer) for axis in (1, 2))
    factors = [(widest // layer[1], tallest // layer[2]) for layer in image.layer]
    # In a scaled image, the transform itself doubles a plane that is halved both ways.
    return [(x // 2, y // 2) if ratio > 1 and x % 2 == y % 2 == 0 else (x, y) for x, y in factors]


def decode(data: bytes, channels: int, options: Options) -> np.ndarray:
    image, ratio = header(data), options.ratio
    require(
        channels in (0, 3) or (channels == 1 and image.layers < 4),
        f"this JPEG cannot give {channels} channels",
    )
    require(ratio in (1, 2, 4, 8), f"ratio = {ratio} is none of 1, 2, 4 and 8")
    size, factors = (-(-image.width // ratio), -(-image.height // ratio)), _sampling(image, ratio)
    limits.check_tensor_size(size, 16)
    top, left, height, width = options.window or (0, 0, size[1], size[0])
    fits = 0 <= top < top + height <= size[1] and 0 <= left < left + width <= size[0]
    require(fits, f"crop_window = {options.window} is not inside an image of {[size[1], size[0]]}")

    # Pillow has the accurate transform with smooth upsampling, or the fast one without. TensorFlow's default
    # is the fast one with, so then the smoothing is done here, on planes that Pillow has left unconverted.
    mode = "CMYK" if image.layers == 4 else "L" if (channels or image.layers) == 1 else "RGB"
    subsampled = mode != "L" and set(factors) != {(1, 1)}
    fast = not options.accurate or (subsampled and not options.fancy)
    converted = image.info.get("adobe_transform", int(mode == "RGB"))
    smooth = fast and subsampled and options.fancy and ratio < 8 and converted != 2
    pixels, rows = _pixels(data, "YCbCr" if smooth and converted else mode, size, fast, options)
    if smooth:
        # libjpeg starts a window at the edge of a block, and looks no further than the window's end.
        start = left - left % (8 // ratio * max(layer[1] for layer in image.layer))
        planes = [
            _smoothed(pixels[:, start : left + width, at], *factor) for at, factor in enumerate(factors)
        ]
        pixels, left = _rgb(*planes) if converted else np.dstack(planes).astype(np.uint8), left - start
    if mode == "CMYK":
        inks = (pixels if "adobe" in image.info else 255 - pixels).astype(np.uint16)
        pixels = (inks[..., :3] * inks[..., 3:] // 255).astype(np.uint8)
    if rows < size[1]:
        pixels = pixels * (np.arange(size[1]) < rows)[:, None, None]
    return pixels[top : top + height, left : left + width]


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
