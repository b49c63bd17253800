"""GIF, WebP and BMP, as TensorFlow reads them."""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxops import limits
from jaxops.kernels import require


class _GifFrame(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    interlaced: bool
    palette: bytes
    transparent: int
    data: bytes


def _gif_frames(data: bytes) -> Iterator[_GifFrame]:
    def palette_at(at: int, flags: int) -> bytes:
        return data[at : at + (6 << (flags & 7))] if flags & 0x80 else b""

    def past_blocks(at: int) -> int:
        while data[at]:
            at += data[at] + 1
        return at + 1

    shared = palette_at(13, data[10])
    at, transparent = 13 + len(shared), -1
    while data[at] != 0x3B:
        require(data[at] in b",!", f"the GIF has an unknown block at byte {at}")
        if data[at] == ord("!"):
            if data[at + 1] == 0xF9:
                transparent = data[at + 6] if data[at + 3] & 1 else -1
            at = past_blocks(at + 2)
        else:
            left, top, width, height, flags = struct.unpack_from("<4HB", data, at + 1)
            own = palette_at(at + 10, flags)
            start = at + 10 + len(own)
            at = past_blocks(start + 1)
            yield _GifFrame(
                left, top, width, height, bool(flags & 0x40), own or shared, transparent, data[start:at]
            )
            transparent = -1


def decode_gif(data: bytes, first_only: bool) -> np.ndarray:
    """TensorFlow paints each frame over the last, whatever its disposal, starting from black."""
    from PIL import Image

    frames = list(_gif_frames(data))[: 1 if first_only else None]
    require(frames, "the GIF has no image")
    shape = (len(frames), max(frame.height for frame in frames), max(frame.width for frame in frames), 3)
    limits.check_tensor_size(shape)
    result = np.zeros(shape, np.uint8)
    for at, frame in enumerate(frames):
        size, bits = (frame.width, frame.height), frame.data[0]
        indices = np.asarray(Image.frombytes("P", size, frame.data[1:], "gif", bits, frame.interlaced, -1))
        result[at] = result[max(at - 1, 0)]
        region = result[at, frame.top : frame.top + frame.height, frame.left : frame.left + frame.width]
        indices = indices[: region.shape[0], : region.shape[1]]
        shown = indices != frame.transparent
        region[shown] = np.frombuffer(frame.palette, np.uint8).reshape(-1, 3)[indices[shown]]
    return result


def decode_webp(data: bytes, channels: int, first_only: bool) -> np.ndarray:
    from PIL import ImageSequence
    from PIL.WebPImagePlugin import WebPImageFile

    image = WebPImageFile(io.BytesIO(data))
    mode = "RGBA" if image.is_animated else image.mode
    require(
        not channels or channels == len(mode) == len(image.mode), f"this WebP cannot give {channels} channels"
    )
    limits.check_tensor_size([image.n_frames, *image.size], 4)
    frames = [image] if first_only else ImageSequence.Iterator(image)
    return np.stack([np.asarray(frame.convert(mode)) for frame in frames])


def decode_bmp(data: bytes, channels: int) -> np.ndarray:
    """TensorFlow reads no palette and no masks: the bytes are grey, or blue, green, red and alpha."""
    start, width, height, bits = struct.unpack_from("<10xi4xii2xh2x", data)
    stored = bits // 8
    require(channels != 1, "a BMP cannot be decoded to 1 channel")
    require(stored in (1, 3, 4), f"the BMP has {bits} bits to a pixel, not 8, 24 or 32")
    stride = (width * stored + 3) // 4 * 4
    whole = width > 0 and height and start >= 0 and len(data) == start + stride * abs(height)
    require(whole, f"the BMP's {len(data)} bytes are not those of {width} by {height} plain pixels")
    rows = np.frombuffer(data, np.uint8, offset=start).reshape(-1, stride)[:: 1 if height < 0 else -1]
    pixels = rows[:, : width * stored].reshape(-1, width, stored)
    alpha = pixels[..., 3:] if stored == 4 else np.full_like(pixels[..., :1], 255)
    return np.dstack([pixels[..., [2, 1, 0] if stored > 1 else [0, 0, 0]], alpha])[..., : channels or stored]
