"""A dataset that keeps its first whole iteration, in memory or in TensorFlow's cache files."""

import os
from collections.abc import Generator

from jaxops.errors import NotFoundError
from jaxops.formats.bundle_writing import writing_bundle
from jaxops.formats.checkpoints import open_checkpoint
from jaxops.formats.stored import Saved
from jaxops.kernels import Resource, kernel, require
from jaxops.kernels.data.dataset import DATA, Cursor, Dataset, dataset, pull
from jaxops.kernels.data.elements import Element, Types, as_array
from jaxops.kernels.data.handles import Deleter, Dummy
from jaxops.kernels.data.hints import Same
from jaxops.kernels.parsing.variants import from_stored, to_stored

_MOST_IN_FILE = 10**7  # the keys have seven digits


class Memory(Dummy):
    elements: list[Element] | None = None

    def close(self) -> None:
        self.elements = None


kernel("AnonymousMemoryCache", host=DATA)(lambda: (Memory(), Deleter()))


class MemoryCache(Same):
    memory: Memory

    def start(self) -> Cursor:
        whole, size = self.memory.elements, self.cardinality()
        return Cursor(
            dataset=self,
            input=self.input_dataset.start() if whole is None else None,
            kept=whole or [],
            index=0,
            size=size,
        )

    def step(self, at: Cursor) -> Element | None:
        if at.input:
            at.kept += filter(None, [pull(at)])
            whole = not at.input or len(at.kept) == at.size
            if whole and self.memory.elements is None:
                self.memory.elements = at.kept
        if at.index == len(at.kept):
            return None
        at.index += 1
        return at.kept[at.index - 1]


class FileCache(Same):
    """The files appear once they are whole. An iteration that was restored half way does not write them."""

    prefix: str
    output_types: Types

    def start(self) -> Cursor:
        cached = self.store.files.is_file(f"{self.prefix}.index")
        return Cursor(
            dataset=self, cached=cached, input=None if cached else self.input_dataset.start(), index=0
        )

    def _keys(self, index: int) -> list[str]:
        width = len(str(len(self.output_types) - 1))
        return [f"{index:7}_{at:{width}}" for at in range(len(self.output_types))]

    def _writer(self) -> Generator[None, Element | None, None]:
        with writing_bundle(self.prefix, self.store.files) as writer:
            index = 0
            while (element := (yield)) is not None:
                require(index < _MOST_IN_FILE, f"a cache file holds at most {_MOST_IN_FILE:,} elements")
                for key, part, dtype in zip(self._keys(index), element, self.output_types):
                    writer.add(Saved(key, to_stored(as_array(part), dtype), dtype))
                index += 1
        yield

    def step(self, at: Cursor) -> Element | None:
        if at.cached:
            at.live = at.live or open_checkpoint(self.prefix, self.store.files)
            keys = self._keys(at.index)
            if keys[0] not in at.live.tensors:
                require(
                    at.index or not at.live.tensors,
                    f"{self.prefix} is not this dataset's cache",
                    NotFoundError,
                )
                return None
            at.index += 1
            return tuple(
                from_stored(at.live.read(key, None, t), t) for key, t in zip(keys, self.output_types)
            )
        if at.input and not at.index and at.live is None:
            writer = self._writer()
            next(writer)
            at.live = writer
        element, writer, at.live = pull(at), at.live, None
        at.index += 1
        if writer:
            writer.send(element)
            at.live = element and writer
        return element


@dataset("CacheDataset", "CacheDatasetV2")
def cache(
    input_dataset: Dataset, filename: bytes, cache: Resource | None = None, *, output_types: Types
) -> Dataset:
    if filename:
        return FileCache(input_dataset, os.fsdecode(filename), output_types)
    return MemoryCache(input_dataset, cache if isinstance(cache, Memory) else Memory())
