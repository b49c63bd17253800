"""Tables held in a dict: the one that is filled once, and the ones that change."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.errors import AbortedError, FailedPreconditionError, UnimplementedError
from jaxops.kernels import Array, Resource, require
from jaxops.kernels.array.arguments import require_same_shape
from jaxops.kernels.values import device_dtype, to_device

Shape = tuple[int, ...]


class Table(Resource):
    """Maps keys of one shape and type to values of another. Its methods take and give NumPy arrays."""

    def __init__(
        self, key_dtype: np.dtype, value_dtype: np.dtype, value_shape: Shape = (), key_shape: Shape = ()
    ) -> None:
        self.key_dtype, self.value_dtype = key_dtype, value_dtype
        self.key_shape, self.value_shape = key_shape, value_shape
        self.lock = threading.Lock()

    def __len__(self) -> int:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return True

    def find(self, keys: np.ndarray, default: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def replace(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Take on the content that `export` gave."""
        raise NotImplementedError

    def insert(self, keys: np.ndarray, values: np.ndarray) -> None:
        raise UnimplementedError(f"the table {self.name!r} is immutable")

    def remove(self, keys: np.ndarray) -> None:
        raise UnimplementedError(f"the table {self.name!r} is immutable")

    def on_device(self) -> Callable[[Array, Array], Array] | None:
        """`find` as a pure JAX function, for a table of numbers that can no longer change. Else None."""
        return None

    def require_types(self, key_dtype: np.dtype, value_dtype: np.dtype | None = None) -> None:
        for what, given, held in (
            ("keys", key_dtype, self.key_dtype),
            ("values", value_dtype, self.value_dtype),
        ):
            if given is not None and given != held:
                names = ["string" if dtype.kind == "O" else dtype.name for dtype in (held, given)]
                raise TypeError(f"the {what} of the table {self.name!r} are {names[0]}, not {names[1]}")

    def batch_of(self, keys: np.ndarray, values: np.ndarray | None = None) -> Shape:
        """The shape in which the keys are arranged. The values, if any, must go with them."""
        self.require_types(keys.dtype, None if values is None else values.dtype)
        batch = keys.shape[: max(keys.ndim - len(self.key_shape), 0)]
        require_same_shape(keys.shape, batch + self.key_shape, "keys")
        if values is not None:
            require_same_shape(values.shape, batch + self.value_shape, "values")
        return batch

    def defaults_for(self, keys: np.ndarray, default: np.ndarray) -> np.ndarray:
        """A default for each key, from one for all or one for each."""
        self.require_types(keys.dtype, default.dtype)
        shape = self.batch_of(keys) + self.value_shape
        if default.shape != self.value_shape:
            require_same_shape(default.shape, shape, "default_value")
        return np.broadcast_to(default, shape)


class MutableTable(Table):
    def __init__(self, key_dtype: np.dtype, value_dtype: np.dtype, value_shape: Shape = ()) -> None:
        super().__init__(key_dtype, value_dtype, value_shape)
        self.entries: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self.entries)

    def _items(self, values: np.ndarray, count: int) -> list[Any]:
        return values.reshape(count, *self.value_shape).tolist()

    def _array(self, values: Iterable[Any], batch: Shape) -> np.ndarray:
        flat = itertools.chain.from_iterable(values) if self.value_shape else values
        return np.fromiter(flat, self.value_dtype).reshape(batch + self.value_shape)

    def _pairs(self, keys: np.ndarray, values: np.ndarray) -> Iterable[tuple[Any, Any]]:
        return zip(keys.ravel().tolist(), self._items(values, math.prod(self.batch_of(keys, values))))

    def find(self, keys: np.ndarray, default: np.ndarray) -> np.ndarray:
        defaults = self._items(self.defaults_for(keys, default), keys.size)
        with self.lock:
            return self._array(map(self.entries.get, keys.ravel().tolist(), defaults), keys.shape)

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        with self.lock:
            return np.fromiter(self.entries, self.key_dtype), self._array(self.entries.values(), (len(self),))

    def replace(self, keys: np.ndarray, values: np.ndarray) -> None:
        self.entries = dict(self._pairs(keys, values))

    def insert(self, keys: np.ndarray, values: np.ndarray) -> None:
        with self.lock:
            self.entries.update(self._pairs(keys, values))

    def remove(self, keys: np.ndarray) -> None:
        self.batch_of(keys)
        with self.lock:
            for key in keys.ravel().tolist():
                self.entries.pop(key, None)


class HashTable(Table):
    """A table of scalars that is initialised once."""

    def __init__(self, key_dtype: np.dtype, value_dtype: np.dtype) -> None:
        super().__init__(key_dtype, value_dtype)
        self.entries: dict[Any, Any] | None = None

    def __len__(self) -> int:
        return len(self.entries or ())

    def find(self, keys: np.ndarray, default: np.ndarray) -> np.ndarray:
        if default.ndim or (keys.dtype, default.dtype) != (self.key_dtype, self.value_dtype):
            self.defaults_for(keys, default)
        if self.entries is None:
            raise FailedPreconditionError(f"the table {self.name!r} is not initialised; run its initialiser")
        first = itertools.repeat(default.item(0) if default.size else None)  # TensorFlow uses no other
        found = map(self.entries.get, keys.ravel().tolist(), first)
        return np.fromiter(found, self.value_dtype, keys.size).reshape(keys.shape)

    def export(self) -> tuple[np.ndarray, np.ndarray]:
        if self.entries is None:
            raise AbortedError(f"the table {self.name!r} is not initialised; run its initialiser")
        return np.fromiter(self.entries, self.key_dtype), np.fromiter(self.entries.values(), self.value_dtype)

    def replace(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Initialise it. A second time changes nothing, and as in TensorFlow only sizes are compared."""
        self.batch_of(keys, values)
        require(keys.size, "a table cannot be initialised with no keys")
        with self.lock:
            if self.entries is not None:
                same = keys.size == len(self.entries)
                require(same, f"the table {self.name!r} already holds other data", FailedPreconditionError)
                return
            pairs = keys.ravel().tolist(), values.ravel().tolist()
            entries = dict(zip(*pairs))
            for key, value in zip(*pairs) if len(entries) < keys.size else ():
                if entries[key] is not value and entries[key] != value:
                    raise FailedPreconditionError(
                        f"the key {key!r} has two values, {value!r} and {entries[key]!r}"
                    )
            self.entries = entries

    def on_device(self) -> Callable[[Array, Array], Array] | None:
        if self.entries is None or self.key_dtype.kind not in "iu" or self.value_dtype.kind == "O":
            return None
        all_keys, all_values = self.export()
        order = all_keys.argsort()
        all_keys, all_values = all_keys[order], all_values[order]

        def find(keys: Array, default: Array) -> Array:
            # With x64 off, a key that does not fit in 32 bits cannot be asked for.
            fits = all_keys.astype(device_dtype(all_keys.dtype)) == all_keys
            known, values = to_device(all_keys[fits]), to_device(all_values[fits])
            keys, fallback = to_device(keys), jnp.ravel(to_device(default))[0].astype(values.dtype)
            if not len(known):
                return jnp.full(keys.shape, fallback)
            places = jnp.searchsorted(known, keys).clip(max=len(known) - 1)
            return jnp.where(known[places] == keys, values[places], fallback)

        return find
