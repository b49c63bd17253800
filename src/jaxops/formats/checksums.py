"""The masked CRC-32C that guards TensorFlow's files."""

from typing import Any


def crc32c(data: Any, so_far: int = 0) -> int:
    """The checksum of bytes or of a contiguous array, continuing an earlier one."""
    import google_crc32c

    return google_crc32c.extend(so_far, data)


def masked(crc: int) -> int:
    """A checksum as it is stored, rotated and offset so that data may itself hold checksums."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
