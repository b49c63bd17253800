"""Slices of a partitioned variable: how ops spell them, and how checkpoints key them."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxops.errors import InvalidArgumentError
from jaxops.schema import messages
from jaxops.schema.messages import Message

WHOLE = (0, -1)


class Slice(NamedTuple):
    """A box within a tensor: a start and a length for each axis, or `WHOLE`."""

    full_shape: tuple[int, ...]
    extents: tuple[tuple[int, int], ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Slice":
        return cls(tuple(shape), (WHOLE,) * len(shape))

    @classmethod
    def parse(cls, spec: str) -> "Slice":
        """From a spelling such as `4 5 0,2:-`: rows 0 and 1 of a 4 by 5 tensor."""
        if match := re.fullmatch(r" *((?:\d+ +)+)((?:(?:-|\d+,0*[1-9]\d*)(?::|\s*$))+)", spec):
            parts = [part.split(",") for part in match[2].strip(": ").split(":")]
            extents = tuple(WHOLE if part == ["-"] else (int(part[0]), int(part[1])) for part in parts)
            if (found := cls(tuple(map(int, match[1].split())), extents)).is_valid:
                return found
        raise InvalidArgumentError(
            f"{spec!r} is not a shape and a slice within it, such as '4 5 0,2:-' for two rows of four"
        )

    @classmethod
    def from_proto(cls, proto: Message, full_shape: Sequence[int]) -> "Slice":
        extents = ((e.start, e.length) if e.HasField("length") else WHOLE for e in proto.extent)
        return cls(tuple(full_shape), tuple(extents))

    def to_proto(self) -> Message:
        extents = [{} if e == WHOLE else {"start": e[0], "length": e[1]} for e in self.extents]
        return messages.TensorSliceProto(extent=extents)

    @property
    def bounds(self) -> list[tuple[int, int]]:
        return [(0, n) if e == WHOLE else (e[0], e[0] + e[1]) for e, n in zip(self.extents, self.full_shape)]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.bounds)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_valid(self) -> bool:
        inside = all(
            0 <= start <= stop <= n < 2**63 for (start, stop), n in zip(self.bounds, self.full_shape)
        )
        return inside and len(self.extents) == len(self.full_shape)

    def overlap(self, other: "Slice") -> "Slice | None":
        both = [(max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(self.bounds, other.bounds)]
        if any(start >= stop for start, stop in both):
            return None
        return Slice(self.full_shape, tuple((start, stop - start) for start, stop in both))

    def within(self, outer: "Slice") -> tuple:
        """The index that takes this slice, as a view, from an array that holds `outer`."""
        pairs = zip(self.bounds, outer.bounds)
        return (*(slice(start - origin, stop - origin) for (start, stop), (origin, _) in pairs), ...)

    def key(self, name: bytes) -> bytes:
        """The key of this slice of a tensor, in an encoding that sorts as its parts do."""
        escaped = re.sub(rb"[\x00\xff]", lambda match: match[0] + bytes([match[0][0] ^ 0xFF]), name)
        numbers = b"".join(_signed(number) for extent in self.extents for number in extent)
        return _unsigned(0) + escaped + b"\x00\x01" + _unsigned(len(self.extents)) + numbers


def _unsigned(number: int) -> bytes:
    length = (number.bit_length() + 7) // 8
    return bytes([length]) + number.to_bytes(length, "big")


def _signed(number: int) -> bytes:
    """Two's complement, with as many leading bits flipped as there are bytes."""
    length = max(number, ~number).bit_length() // 7 + 1
    return (number % 256**length ^ (2**length - 1) << 7 * length).to_bytes(length, "big")
