"""PNG, with libpng's conversions and its choice of filters.

Pillow has no colour images of 16 bits, so it only inflates and unfilters the rows.
"""

import struct
import zlib

import numpy as np

from jaxops import limits
from jaxops.kernels import require

MAGIC = b"\x89PNG\r\n\x1a\n"

_HEADER = struct.Struct(">IIBBxxB")  # width, height, bits, colour type, interlacing
_PALETTE = 3
_SAMPLES = {0: 1, 4: 2, 2: 3, 6: 4, _PALETTE: 1}  # by colour type
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_LUMA = np.array([9797, 19234, 3737])  # in 15 bits


def _chunks(data: bytes) -> dict[bytes, bytes]:
    found: dict[bytes, list[bytes]] = {}
    position = len(MAGIC)
    while b"IEND" not in found:
        size, name = struct.unpack_from(">I4s", data, position)
        start, position = position + 4, position + size + 12
        intact = zlib.crc32(data[start : position - 4]) == struct.unpack_from(">I", data, position - 4)[0]
        require(intact or name[:1].islower(), f"the PNG's chunk {name!r} fails its checksum")
        if intact:
            found.setdefault(name, []).append(data[start + 4 : position - 4])
    require({b"IHDR", b"IDAT"} <= found.keys(), "the PNG lacks its header or its pixels")
    return {name: b"".join(parts) for name, parts in found.items()}


def _samples(data: bytes, size: tuple[int, int], count: int, bits: int, interlaced: int) -> np.ndarray:
    from PIL import Image

    def unpacked(mode: str, layout: str) -> np.ndarray:
        return np.atleast_3d(np.asarray(Image.frombytes(mode, size, data, "zip", layout, interlaced)))

    if bits < 8:
        return unpacked("P", f"P;{bits}")
    if count * bits <= 32:
        mode = _MODES[count * bits // 8]
        return unpacked(mode, mode).view(f">u{bits // 8}").astype(f"u{bits // 8}", copy=False)
    mode = _MODES[count]
    return unpacked(mode, f"{mode};16B").astype(np.uint16) << 8 | unpacked(mode, f"{mode};16L")


def _grey(colour: np.ndarray, chunks: dict[bytes, bytes]) -> np.ndarray:
    """libpng mixes in linear light if the file gives its gamma, and rounds in some cases only."""
    top = np.iinfo(colour.dtype).max
    gamma = 0.45455 if b"sRGB" in chunks else int.from_bytes(chunks.get(b"gAMA", b"")) / 1e5 or 1
    if abs(gamma - 1) <= 0.05:
        return (colour @ _LUMA + 2**14 * (top > 255) >> 15).astype(colour.dtype)[..., None]
    linear, back = (
        np.floor(top * np.linspace(0, 1, top + 1) ** power + 0.5).astype(int) for power in (1 / gamma, gamma)
    )
    mixed = back[linear[colour] @ _LUMA + 2**14 >> 15]
    return np.where(np.ptp(colour, axis=-1), mixed, colour[..., 0]).astype(colour.dtype)[..., None]


def decode(data: bytes, channels: int, wide: bool) -> np.ndarray:
    """Pixels of 16 bits if `wide`, else of 8."""
    chunks = _chunks(data)
    width, height, bits, kind, interlaced = _HEADER.unpack(chunks[b"IHDR"])
    depths = (1, 2, 4, 8, 16) if kind == 0 else (1, 2, 4, 8) if kind == _PALETTE else (8, 16)
    require(kind in _SAMPLES and bits in depths and width and height, "the PNG's header is not valid")
    limits.check_tensor_size([height, width], 32)
    pixels = _samples(chunks[b"IDAT"], (width, height), _SAMPLES[kind], bits, interlaced)
    clear, top, alpha = chunks.get(b"tRNS"), 2 ** max(bits, 8) - 1, None
    channels = channels or (_SAMPLES[kind] if kind != _PALETTE else 4 if clear else 3)
    if kind == _PALETTE:
        require(b"PLTE" in chunks, "the PNG lacks its palette")
        alpha = np.frombuffer(clear.ljust(256, b"\xff"), np.uint8)[pixels] if clear else None
        pixels = np.frombuffer(chunks[b"PLTE"].ljust(768, b"\0"), np.uint8).reshape(-1, 3)[pixels[..., 0]]
    elif _SAMPLES[kind] % 2 == 0:
        pixels, alpha = pixels[..., :-1], pixels[..., -1:]
    else:
        if clear and len(clear) == 2 * _SAMPLES[kind]:
            alpha = (pixels != np.frombuffer(clear, ">u2")).any(-1, keepdims=True) * pixels.dtype.type(top)
        pixels = pixels * (top // (2**bits - 1))
    if channels < 3 and pixels.shape[2] == 3:
        pixels = _grey(pixels, chunks)
    elif channels >= 3 and pixels.shape[2] == 1:
        pixels = pixels.repeat(3, 2)
    if channels % 2 == 0:
        # TensorFlow's opaque is the file's greatest value, even if that has fewer than 8 bits.
        pixels = np.dstack([pixels, np.full_like(pixels[..., :1], 2**bits - 1) if alpha is None else alpha])
    if wide == (bits == 16):
        return pixels
    return pixels.astype(np.uint16) * 257 if wide else (pixels >> 8).astype(np.uint8)


def _filtered(rows: np.ndarray, step: int) -> bytes:
    """Each row under the filter that leaves the least sum of magnitudes, after that filter's number."""
    around = np.pad(rows.astype(np.int16), ((1, 0), (step, 0)))
    left, up, corner = around[1:, :-step], around[:-1, step:], around[:-1, :-step]
    to_left, to_up, to_corner = abs(up - corner), abs(left - corner), abs(left + up - 2 * corner)
    paeth = np.where(
        (to_left <= to_up) & (to_left <= to_corner), left, np.where(to_up <= to_corner, up, corner)
    )
    options = np.stack([rows - np.uint8(guess) for guess in (0, left, up, left + up >> 1, paeth)])
    costs = np.minimum(options, -options).sum(2, np.int64)
    tall, wide = len(rows) > 1, rows.shape[1] > step
    costs[~np.array([True, wide, tall, tall and wide, tall and wide])] = 2**62
    best = costs.argmin(0)
    return np.column_stack([best.astype(np.uint8), options[best, np.arange(len(rows))]]).tobytes()


def _deflated(data: bytes, level: int, filtered: bool) -> bytes:
    """A small image gets a small window, and a header that claims the smallest that will do."""
    window = min(max((len(data) + 261).bit_length(), 9), 15)
    deflater = zlib.compressobj(level, zlib.DEFLATED, window, 9, zlib.Z_FILTERED if filtered else 0)
    stream = deflater.compress(data) + deflater.flush()
    start = min(max((len(data) - 1).bit_length() - 8, 0), 7) << 12 | 0x800 | stream[1] & 0xE0
    return (start + 31 - start % 31).to_bytes(2) + stream[2:]


def encode(pixels: np.ndarray, level: int = -1) -> bytes:
    height, width, channels = pixels.shape
    require(pixels.size and channels <= 4, f"shape {list(pixels.shape)} is no PNG")
    require(-1 <= level <= 9, f"compression = {level} is not in [-1, 9]")
    rows = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">")).reshape(height, -1).view(np.uint8)
    stream = _deflated(_filtered(rows, channels * pixels.itemsize), level, height * width > 1)
    chunks = [
        b"IHDR" + _HEADER.pack(width, height, 8 * pixels.itemsize, (0, 4, 2, 6)[channels - 1], 0),
        *(b"IDAT" + stream[at : at + 8192] for at in range(0, len(stream), 8192)),
        b"IEND",
    ]
    return MAGIC + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )
