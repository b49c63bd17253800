"""Makes a column of a JPEG its last, with no decoding, so that colours are smoothed as at a window's edge.

A plain JPEG is one stream of blocks, row after row. A few blank blocks before the stream push the end of each
row to the start of the next, and the width in the header can then cut the last block where the window ends.

    a b c d          . . a b
    e f g h    to    c d e f
"""

from jaxops.kernels.codecs.jpeg_header import Header

_NO_CHANGE = _END_OF_BLOCK = 0  # the symbols for a block's mean, and for the rest of its coefficients


def _tables(data: bytes) -> dict[int, bytes]:
    """Huffman tables by class and number. Each counts its codes of 1 to 16 bits, then lists their symbols."""
    tables = {}
    while data:
        end = 17 + sum(data[1:17])
        tables[data[0]], data = data[1:end], data[end:]
    return tables


def _code(table: bytes, symbol: int) -> str:
    """A symbol's bits. ValueError if it has none."""
    index, first, length = table.index(symbol, 16) - 16, 0, 1
    while index >= (count := table[length - 1]):
        index, first, length = index - count, first + count << 1, length + 1
    return f"{first + index:0{length}b}"


def _blank_blocks(data: bytes, image: Header, count: int) -> bytes:
    """Whole bytes, after which the decoder is as it was at the start. Raises if a code is missing."""
    tables, choices = _tables(image.huffman_tables), data[image.scan_at + 6 : image.scan_at + 14 : 2]
    codes = [(tables[choice >> 4], tables[0x10 | choice & 15]) for choice in choices[: len(image.sampling)]]
    bits = count * "".join(
        (_code(means, _NO_CHANGE) + _code(rest, _END_OF_BLOCK)) * across * down
        for (means, rest), (across, down) in zip(codes, image.sampling)
    )
    # Coefficients in the first block fill the last byte. One with an odd number of bits always can.
    (means, rest), size, filler = codes[0], 0, ""
    while len(bits) % 8 and not len(filler) % 2:
        size += 1
        filler = _code(rest, size) + "1" * size
    place = len(_code(means, _NO_CHANGE))
    while len(bits) % 8:
        bits = bits[:place] + filler + bits[place:]
    return int(bits or "0", 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")


def ending_at(data: bytes, image: Header, right: int) -> tuple[bytes, Header] | None:
    """A file whose last columns are the first `right` of this one, or None if it cannot be made."""
    if (at := image.height_at) is None:
        return None
    block, layers = 8 * max(across for across, _ in image.sampling), len(image.sampling)
    count = -(-image.width // block) - -(-right // block)
    width, stream_at = count * block + right, image.scan_at + 8 + 2 * layers
    if data[at + 5 : at + 5 + 3 * layers : 3] != data[image.scan_at + 5 : stream_at - 3 : 2]:
        return None  # the stream has the components in another order
    try:
        head = data[: at + 2], width.to_bytes(2), data[at + 4 : stream_at], _blank_blocks(data, image, count)
    except (KeyError, ValueError, OverflowError):
        return None
    return b"".join([*head, memoryview(data)[stream_at:]]), image._replace(width=width)
