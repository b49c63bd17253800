"""What a JPEG file says of itself before its pixels, and changes to that which steer a decoder."""

import struct
from typing import NamedTuple

_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">HHB")
_BASELINE, _HUFFMAN, _SCAN, _RESTARTS, _ADOBE = 0xC0, 0xC4, 0xDA, 0xDD, 0xEE
_FRAMES = set(range(0xC0, 0xD0)) - {_HUFFMAN, 0xC8, 0xCC}
_NO_TRANSFORM = b"\xff\xee\0\x0eAdobe\0\x64" + bytes(5)


class Header(NamedTuple):
    height: int
    width: int
    sampling: list[
        tuple[int, int]
    ]  # each component's share of a block, across and down, in units of 8 samples
    adobe_transform: int | None  # how its colours are stored, if Adobe's segment says so
    height_at: int | None  # where the height is stored, if the rows follow each other in one plain stream
    scan_at: int  # where the segment that opens the pixels starts
    huffman_tables: bytes  # those that come before it


def header(data: bytes) -> Header:
    """A damaged one raises ValueError, IndexError or struct.error."""
    at, places, tables = 2, dict[int, int](), list[bytes]()
    while _SCAN not in places:
        at = data.index(0xFF, at)  # libjpeg skips stray bytes
        _, marker, length = _SEGMENT.unpack_from(data, at)
        if marker in (0, 1, 0xFF) or 0xD0 <= marker <= 0xD8:  # these have no content
            at += 1
            continue
        if marker != _ADOBE or (data.startswith(b"Adobe", at + 4) and length >= 14):
            places.setdefault(marker, at + 4)
        if marker == _HUFFMAN:
            tables.append(data[at + 4 : at + 2 + length])
        at += 2 + length
    frames = _FRAMES & places.keys()
    if len(frames) != 1 or at > len(data):
        raise ValueError("its header is incomplete")
    at = places[frames.pop()] + 1
    height, width, count = _FRAME.unpack_from(data, at)
    if not (height and width and count in (1, 3, 4) and data[at - 1] == 8):
        raise ValueError(f"it has {height} by {width} pixels of {count} components of {data[at - 1]} bits")
    sampling = [divmod(data[at + 6 + 3 * component], 16) for component in range(count)]
    transform = data[places[_ADOBE] + 11] if _ADOBE in places else None
    in_order = _BASELINE in places and _RESTARTS not in places and data[places[_SCAN]] == count
    return Header(
        height, width, sampling, transform, at if in_order else None, places[_SCAN] - 4, b"".join(tables)
    )


def with_height(data: bytes, image: Header, height: int) -> tuple[bytes, Header]:
    """A file that ends after fewer rows."""
    assert image.height_at is not None
    parts = data[: image.height_at], height.to_bytes(2), memoryview(data)[image.height_at + 2 :]
    return b"".join(parts), image._replace(height=height)


def as_unconverted(data: bytes, image: Header) -> bytes:
    """A file that claims to hold RGB or CMYK, so that a decoder gives its components as they are stored."""
    return data[: image.scan_at].replace(b"JFIF\0", bytes(5)) + _NO_TRANSFORM + data[image.scan_at :]
