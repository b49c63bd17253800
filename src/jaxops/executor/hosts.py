"""How the processes of a job tell each other things: through small programs on their devices.

Like any program on a mesh, each call must be made by all the processes, in the same order.
"""

import functools
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxops.formats.checksums import crc32c
from jaxops.kernels.values import is_traced

CHUNK_BYTES = 16 << 20  # the most of an array that lies on one device while it passes between hosts
_NOTE_BYTES = 4096  # a value that takes more needs a second exchange


def is_on_mesh(value: Any) -> bool:
    """Whether this is an array that lies on several devices."""
    return isinstance(value, jax.Array) and not is_traced(value) and len(value.sharding.device_set) > 1


def is_global(value: Any) -> bool:
    """Whether this is an array that lies partly on other hosts."""
    return is_on_mesh(value) and not value.is_fully_addressable


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checksum(array: np.ndarray) -> int:
    if array.dtype.kind == "O":
        return crc32c(repr(array.tolist()).encode())
    return crc32c(_bytes_of(array)) if array.size else 0


def _padded(data: np.ndarray, size: int) -> np.ndarray:
    words = np.zeros(size // 4, np.uint32)
    words.view(np.uint8)[: len(data)] = data
    return words


def _bucket(size: int) -> int:
    """Few sizes mean few programs."""
    return max(1024, 1 << (size - 1).bit_length())


class Hosts:
    """The processes that own some devices. `ids` lists their indices, and `is_first` marks one of them."""

    def __init__(self, devices: frozenset[Any]) -> None:
        self.ids = sorted({device.process_index for device in devices})
        self.is_first = jax.process_index() == self.ids[0]
        ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
        self._local = [device for device in ordered if device.process_index == jax.process_index()]
        mesh = Mesh(np.array(ordered), ("devices",))
        self._split, everywhere = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["devices"], []))
        self._gather = jax.jit(lambda rows: rows, out_shardings=everywhere)
        self._sum = jax.jit(lambda rows: rows.sum(0, np.uint32), out_shardings=everywhere)

    @staticmethod
    def of(devices: Iterable[Any]) -> "Hosts":
        return _hosts(frozenset(devices))

    def _launch(self, program: Any, rows: Iterable[np.ndarray]) -> Callable[[], np.ndarray]:
        """Run a program on a row for each device. The result is a function that waits for its answer."""
        with jax.ensure_compile_time_eval():
            pieces = [jax.device_put(row[None], device) for row, device in zip(rows, self._local)]
            shape = (self._split.num_devices, pieces[0].size)
            answer = program(jax.make_array_from_single_device_arrays(shape, self._split, pieces))
        return lambda: jax.device_get(answer.addressable_data(0))

    def exchange(self, data: bytes, size: int) -> Callable[[], list[bytes]]:
        """Start sending each host's data, padded to one size, to all. The result waits for them."""
        count = len(self._local)
        words = _padded(np.frombuffer(data, np.uint8), -(-size // (4 * count)) * 4 * count)
        answer = self._launch(self._gather, words.reshape(count, -1))
        return lambda: [row.tobytes() for row in answer().reshape(len(self.ids), -1)]

    def start_gathering(self, value: Any) -> Callable[[], list[Any]]:
        """`gathered`, behind the programs that are queued. Calling the result waits for it."""
        data = pickle.dumps(value)
        first = self.exchange(len(data).to_bytes(8, "little") + data[: _NOTE_BYTES - 8], _NOTE_BYTES)

        def finish() -> list[Any]:
            rows = first()
            longest = max(int.from_bytes(row[:8], "little") for row in rows)
            whole = (
                [row[8:] for row in rows]
                if longest + 8 <= _NOTE_BYTES
                else self.exchange(data, _bucket(longest))()
            )
            return [*map(pickle.loads, whole)]

        return finish

    def gathered(self, value: Any) -> list[Any]:
        """Every host's value, in the order of `ids`."""
        return self.start_gathering(value)()

    def broadcast(self, sender: int, value: np.ndarray | None, into: np.ndarray | None, size: int) -> None:
        """Copy one process's array of `size` bytes into that of each host that gives one."""
        sent = _bytes_of(value) if value is not None and sender == jax.process_index() else None
        for start in range(0, size, CHUNK_BYTES):
            length = min(CHUNK_BYTES, size - start)
            rows = [np.zeros(_bucket(length) // 4, np.uint32)] * len(self._local)
            if sent is not None:
                rows[0] = _padded(sent[start : start + length], _bucket(length))
            received = self._launch(self._sum, rows)()
            if into is not None:
                _bytes_of(into)[start : start + length] = received.view(np.uint8)[:length]

    def agreed(self, tree: Any) -> Any:
        """With the first host's values wherever the NumPy arrays differ, as random first values do."""
        leaves, structure = jax.tree.flatten(tree)
        own = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray) and x.dtype.kind != "O"]
        told = self.gathered([(leaves[index].shape, checksum(leaves[index])) for index in own])
        for index, (first, *others) in zip(own, zip(*told, strict=True)):
            if any(other != first for other in others):
                value = np.empty(first[0], leaves[index].dtype)
                self.broadcast(self.ids[0], leaves[index], value, value.nbytes)
                leaves[index] = value
        return jax.tree.unflatten(structure, leaves)

    def together(self, work: Callable[[], Any]) -> Any:
        """Do some work on each host, and wait for all. If it fails on one, it fails on all."""
        try:
            result = work()
        except Exception as error:
            self.gathered(error if type(error).__module__ == "jaxops.errors" else RuntimeError(repr(error)))
            raise
        if errors := [error for error in self.gathered(None) if error is not None]:
            raise errors[0]
        return result


_hosts = functools.lru_cache(8)(Hosts)


def is_split_over_hosts(value: Any) -> bool:
    return is_global(value) and not value.is_fully_replicated


def on_host(array: Any, keep: bool = True) -> Any:
    """An array, however it is sharded, as a NumPy array. No device ever holds it whole.

    If it is split over hosts, all must call this. Those that do not `keep` it only help, and get None.
    """
    if not is_split_over_hosts(array):
        return np.asarray(array) if keep else None
    hosts = Hosts.of(array.sharding.device_set)
    whole = np.empty(array.shape, array.dtype) if keep else None
    own = {shard.device: shard.data for shard in array.addressable_shards}
    places = array.sharding.devices_indices_map(array.shape)
    senders = {repr(places[device]): device for device in sorted(places, key=lambda device: device.id)}
    for device in senders.values():
        shard = np.empty(array.sharding.shard_shape(array.shape), array.dtype)
        hosts.broadcast(
            device.process_index, np.asarray(own[device]) if device in own else None, shard, shard.nbytes
        )
        if whole is not None:
            whole[places[device]] = shard
    return whole
