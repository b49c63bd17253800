"""TensorFlow's hash functions, bit for bit, and the ops that expose them."""

import functools
import struct
from collections.abc import Callable, Sequence

import numpy as np

from jaxops.kernels import kernel, require
from jaxops.kernels.strings.elements import STRINGS, mapped, one
from jaxops.kernels.traits import ITEMWISE, KEEPS_SHAPE

MASK_64 = 2**64 - 1
_MULTIPLIER = 0xC6A4A7935BD1E995


def murmur64(data: bytes) -> int:
    """TensorFlow's `Hash64`: MurmurHash64A with its own seed."""
    state = 0xDECAFCAFFE ^ (len(data) * _MULTIPLIER & MASK_64)
    whole = len(data) & ~7
    for (word,) in struct.iter_unpack("<Q", data[:whole]):
        word = word * _MULTIPLIER & MASK_64
        state = (state ^ (word ^ word >> 47) * _MULTIPLIER) * _MULTIPLIER & MASK_64
    if whole < len(data):
        state = (state ^ int.from_bytes(data[whole:], "little")) * _MULTIPLIER & MASK_64
    state = (state ^ state >> 47) * _MULTIPLIER & MASK_64
    return state ^ state >> 47


@functools.cache
def farm_hash(bits: int) -> Callable[[bytes], int]:
    """FarmHash's Fingerprint64 or Fingerprint128, from the package cityhash.

    pyfarmhash, which TFX installs, replaces that package's module with one that spells the names otherwise.
    """
    import farmhash

    if hasattr(farmhash, "Fingerprint64"):
        return getattr(farmhash, f"Fingerprint{bits}")
    if bits == 64:
        return farmhash.fingerprint64
    return lambda data: int.from_bytes(struct.pack(">2Q", *farmhash.fingerprint128(data)))


def fingerprints(strings: np.ndarray) -> np.ndarray:
    """FarmHash's Fingerprint64 of each string."""
    return mapped(farm_hash(64), strings, np.uint64)


def keyed_hashes(strings: np.ndarray, key: Sequence[int]) -> np.ndarray:
    """SipHash-2-4 of each string, under a key of two 64-bit words."""
    import siphash24

    require(len(key) == 2, f"the key must have 2 elements, not {len(key)}")
    secret = struct.pack("<2Q", *(word & MASK_64 for word in key))
    digests = b"".join([siphash24.siphash24(item, key=secret).digest() for item in strings.flat])
    return np.frombuffer(digests, "<u8").reshape(strings.shape)


def chained(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """TensorFlow's `FingerprintCat64`: one fingerprint from two, on uint64 arrays."""
    multiplier = np.uint64(_MULTIPLIER)

    def mixed(value: np.ndarray) -> np.ndarray:
        return value ^ value >> np.uint64(47)

    result = (first ^ multiplier ^ mixed(second * multiplier) * multiplier) * multiplier
    return mixed(mixed(result) * multiplier)


def _buckets(
    hashes: Callable[[np.ndarray], np.ndarray], input: np.ndarray, *, num_buckets: int
) -> np.ndarray:
    require(num_buckets > 0, f"num_buckets = {num_buckets} is not positive")
    return (hashes(input) % np.uint64(num_buckets)).astype(np.int64)


kernel("StringToHashBucketFast", traits=ITEMWISE | KEEPS_SHAPE, host=STRINGS)(
    functools.partial(_buckets, fingerprints)
)
kernel("StringToHashBucket", traits=ITEMWISE | KEEPS_SHAPE, host=STRINGS)(
    functools.partial(_buckets, lambda strings: mapped(murmur64, strings, np.uint64))
)


@kernel("StringToHashBucketStrong", traits=ITEMWISE | KEEPS_SHAPE, host=STRINGS)
def strong_buckets(input: np.ndarray, *, num_buckets: int, key: tuple[int, ...]) -> np.ndarray:
    return _buckets(lambda strings: keyed_hashes(strings, key), input, num_buckets=num_buckets)


@kernel("Fingerprint", host="it hashes bytes")
def fingerprint(data: np.ndarray, method: np.ndarray) -> np.ndarray:
    require(one(method, "method") == b"farmhash64", f"the method {method.item()!r} is not 'farmhash64'")
    require(data.ndim > 0, "data must have rank at least 1")
    if data.dtype == object and data.size == len(data):
        hashes = fingerprints(data.ravel())
    else:
        rows = fingerprints(data) if data.dtype == object else data
        hashes = fingerprints(np.fromiter((row.tobytes() for row in rows), object))
    return hashes.astype("<u8").view(np.uint8).reshape(-1, 8)
