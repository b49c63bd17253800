"""The table with open addressing.

Its export is its buckets, empty ones included, and checkpoints hold that export. So the hash, the probing
and the growth are all TensorFlow's.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxops import limits
from jaxops.kernels import require
from jaxops.kernels.array.arguments import require_same_shape
from jaxops.kernels.lookup.tables import Shape, Table
from jaxops.kernels.strings.hashing import MASK_64, murmur64
from jaxops.schema import tensors

Key = tuple[Any, ...]


def _hash(key: Key) -> int:
    words = [murmur64(part) if isinstance(part, bytes) else part & MASK_64 for part in key]
    if len(words) == 1:
        return words[0]
    state = 0
    for word in words:
        state ^= (word + 0x9E3779B97F4A7800 + (state << 10) + (state >> 4)) & MASK_64
    return state


def _require_bucket_count(count: int) -> None:
    require(
        count >= 4 and not count & count - 1, f"{count} buckets: the number must be a power of 2, at least 4"
    )


class DenseTable(Table):
    def __init__(
        self,
        empty_key: np.ndarray,
        deleted_key: np.ndarray | None,
        value_dtype: np.dtype,
        value_shape: Shape,
        buckets: int,
        max_load: float,
    ) -> None:
        require(0 < max_load < 1, f"max_load_factor = {max_load} is not between 0 and 1")
        require(empty_key.ndim <= 1 and len(value_shape) <= 1, "keys and values must be scalars or vectors")
        super().__init__(empty_key.dtype, value_dtype, value_shape, empty_key.shape)
        self.empty: Key = tuple(empty_key.ravel().tolist())
        self.deleted: Key | None = None
        if deleted_key is not None:
            require_same_shape(deleted_key.shape, empty_key.shape, "deleted_key")
            self.deleted = tuple(deleted_key.ravel().tolist())
        require(self.empty != self.deleted, "empty_key and deleted_key must differ")
        self.max_load = np.float32(max_load)
        self._clear(buckets)

    def _clear(self, buckets: int) -> None:
        _require_bucket_count(buckets)
        limits.check_tensor_size([buckets, len(self.empty) + math.prod(self.value_shape)], 8)
        self.keys: list[Any] = [self.empty] * buckets
        self.values = tensors.zeros((buckets, math.prod(self.value_shape)), self.value_dtype)
        self.count = 0

    def __len__(self) -> int:
        return self.count

    def _rows(self, keys: np.ndarray, values: np.ndarray | None = None) -> list[Key]:
        count = math.prod(self.batch_of(keys, values))
        rows = list(map(tuple, keys.reshape(count, len(self.empty)).tolist()))
        require(self.empty not in rows and self.deleted not in rows, "empty_key and deleted_key are not keys")
        return rows

    def _probes(self, key: Key) -> Iterator[int]:
        bucket, mask = _hash(key), len(self.keys) - 1
        for step in range(len(self.keys)):
            bucket = (bucket + step) & mask
            yield bucket

    def _bucket_of(self, key: Key) -> int:
        """Where a key is, or -1."""
        for bucket in self._probes(key):
            if self.keys[bucket] == key:
                return bucket
            if self.keys[bucket] == self.empty:
                break
        return -1

    def _put(self, key: Key, value: np.ndarray) -> None:
        bucket = self._bucket_of(key)
        if bucket < 0:
            bucket = next(at for at in self._probes(key) if self.keys[at] in (self.empty, self.deleted))
            self.count += 1
        self.keys[bucket], self.values[bucket] = key, value

    def find(self, keys: np.ndarray, default: np.ndarray) -> np.ndarray:
        rows, defaults = self._rows(keys), self.defaults_for(keys, default)
        with self.lock:
            buckets = np.fromiter(map(self._bucket_of, rows), np.intp)
            found = self.values[buckets]
        return np.where(buckets[:, None] >= 0, found, defaults.reshape(found.shape)).reshape(defaults.shape)

    def insert(self, keys: np.ndarray, values: np.ndarray) -> None:
        rows = self._rows(keys, values)
        with self.lock:
            old_keys, old_values, buckets = self.keys, self.values, len(self.keys)
            while self.count + len(rows) > buckets * self.max_load:
                buckets *= 2
            if buckets > len(old_keys):
                self._clear(buckets)
                for key, value in zip(old_keys, old_values):
                    if key not in (self.empty, self.deleted):
                        self._put(key, value)
            for key, value in zip(rows, values.reshape(len(rows), self.values.shape[1])):
                self._put(key, value)

    def remove(self, keys: np.ndarray) -> None:
        require(self.deleted is not None, "this table has no deleted_key")
        rows = self._rows(keys)
        with self.lock:
            for key in rows:
                if (bucket := self._bucket_of(key)) >= 0:
                    self.keys[bucket] = self.deleted
                    self.count -= 1

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        with self.lock:
            return np.array(self.keys, self.key_dtype), self.values.copy()

    def replace(self, keys: np.ndarray, values: np.ndarray) -> None:
        self.require_types(keys.dtype, values.dtype)
        _require_bucket_count(len(keys))
        require_same_shape(keys.shape, (len(keys), len(self.empty)), "keys")
        require_same_shape(values.shape, (len(keys), self.values.shape[1]), "values")
        with self.lock:
            self.keys, self.values = list(map(tuple, keys.tolist())), values.copy()
            self.count = sum(key not in (self.empty, self.deleted) for key in self.keys)
