"""JPEG, on libjpeg-turbo as in TensorFlow: through simplejpeg to decode, and through Pillow to encode."""

import io
import struct
from typing import NamedTuple

import numpy as np

from jaxops import limits
from jaxops.kernels import require
from jaxops.kernels.codecs import jpeg_planes, jpeg_shifting
from jaxops.kernels.codecs.jpeg_header import Header, as_unconverted, header, with_height

_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_JFIF_END = 20  # where the segment that opens every file that we write ends
_TALLEST_BLOCK = 32


class Options(NamedTuple):
    ratio: int = 1
    fancy: bool = True
    accurate: bool = False
    recover: bool = False
    fraction: float = 1  # of the rows, the least that a file that is cut short must hold
    window: list[int] | None = None  # top, left, height and width


def _natively(data: bytes, image: Header, depth: int, options: Options, cut: bool) -> np.ndarray | None:
    """The whole image by simplejpeg, or None if it finds any fault. cut: more data follows the last row."""
    import simplejpeg

    if options.ratio > 1 and max(image.height, image.width) < 16:
        return None  # it infers the scale from the size, which is then ambiguous
    shape = -(-image.height // options.ratio), -(-image.width // options.ratio), depth
    pixels, space = np.empty(shape, np.uint8), {1: "GRAY", 3: "RGB", 4: "CMYK"}[depth]
    least = shape[:2] if options.ratio > 1 else (0, 0)
    try:
        found = simplejpeg.decode_jpeg(
            data, space, not options.accurate, not options.fancy, *least, 1, pixels
        )
    except ValueError as error:
        return pixels if cut and "extraneous bytes before marker 0xd9" in str(error) else None
    return pixels if found.shape == shape else None


def _columns(data: bytes, image: Header, depth: int, options: Options, window: list[int]) -> np.ndarray:
    """A window's columns, from the top of the image down to the window's last row at least."""
    (top, left, height, width), ratio, all_rows = window, options.ratio, -(-image.height // options.ratio)
    bottom, right = top + height, left + width
    needed = (bottom + 2) * ratio  # smoothing looks at the next sample
    if cut := image.height_at is not None and _TALLEST_BLOCK <= needed < image.height:
        data, image = with_height(data, image, needed)

    # libjpeg starts a window at the edge of a block, and its smoothing looks no further than either end.
    widths = {across for across, _ in image.sampling}
    block = 8 // ratio * max(widths)
    start = left - left % block
    sides = set()  # the columns of the window that differ from the whole image's
    if options.window and depth > 1 and options.fancy and jpeg_planes.is_smoothed_across(image, ratio):
        if left == start > 0 or right - start <= 2:
            sides.add(left)
        if (right < -(-image.width // ratio) and right % 2 == 0) or right - start <= 2:
            sides.add(right - 1)
    # Mostly it is the last column alone. An image of up to 4 columns would not be smoothed at all.
    if sides == {right - 1} and left > 0 and right > max(start + 2, 4) and ratio == 1:
        shifted = jpeg_shifting.ending_at(data, image, right)
        if shifted and (pixels := _natively(*shifted, depth, options, True)) is not None:
            return pixels[:, -width:]

    pixels = _natively(data, image, depth, options, cut)
    if pixels is None:
        whole = data + b"\xff\xd9" * options.recover  # given an end marker, libjpeg makes up the rest
        settings = depth == 1, ratio, options.fancy, options.accurate
        pixels, good = jpeg_planes.decode(whole, image, slice(start, right), *settings)
        enough = good >= min(options.fraction, 1) * (bottom if cut else all_rows)
        require(enough, f"the JPEG is cut short after {good} of {all_rows} rows")
        return (pixels * (np.arange(len(pixels)) < good)[:, None, None])[:, left - start :]

    plain = options._replace(fancy=False)
    if sides and (stored := _natively(as_unconverted(data, image), image, depth, plain, cut)) is not None:
        for column in sides:
            pixels[:, column] = jpeg_planes.side(stored[:, start:right], column - start, image, ratio)
    return pixels[:, left:right]


def decode(data: bytes, channels: int, options: Options) -> np.ndarray:
    image, ratio = header(data), options.ratio
    layers = len(image.sampling)
    require(
        channels in (0, 3) or (channels == 1 and layers < 4), f"this JPEG cannot give {channels} channels"
    )
    require(ratio in (1, 2, 4, 8), f"ratio = {ratio} is none of 1, 2, 4 and 8")
    rows, columns = -(-image.height // ratio), -(-image.width // ratio)
    limits.check_tensor_size((rows, columns), 16)
    top, left, height, width = window = options.window or [0, 0, rows, columns]
    fits = 0 <= top < top + height <= rows and 0 <= left < left + width <= columns
    require(fits, f"crop_window = {options.window} is not inside an image of {[rows, columns]}")
    pixels = _columns(data, image, 4 if layers == 4 else channels or layers, options, window)[
        top : top + height
    ]
    if layers == 4:
        inks = (255 - pixels if image.adobe_transform is None else pixels).astype(np.uint16)
        return (inks[..., :3] * inks[..., 3:] // 255).astype(np.uint8)
    return pixels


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
