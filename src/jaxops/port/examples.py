"""Chooses the inputs on which a model is studied and checked: two sets, of different sizes if it allows."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxops.errors import InvalidArgumentError, OpError
from jaxops.port.reference import Reference, is_static
from jaxops.runtime.feeds import Feed

Example = list[np.ndarray]

_SIDES = (8, None, 32, 224)  # tried for free dimensions other than the first; None for the batch size
_SHAPES = ((None,), (), (None, None), (None, None, None, 1), (None, None, None, 3))  # tried for unknown ranks
_MOST_TRIES = 40


def _made_up(feed: Feed, shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    assert feed.dtype is not None
    values = generator.random(shape)
    return np.asarray(values if feed.dtype.is_inexact else values < 0.5, feed.dtype.numpy)


def _firsts(feeds: Sequence[Feed], given: Mapping[str, np.ndarray]) -> Iterator[Example]:
    missing = [feed for feed in feeds if feed.name not in given]
    options = [_SHAPES if feed.shape is None else [feed.shape] for feed in missing]
    batch = next((len(given[f.name]) for f in feeds if f.name in given and f.shape and f.shape[0] is None), 2)
    tried = set()
    for shapes, side in itertools.islice(itertools.product(itertools.product(*options), _SIDES), _MOST_TRIES):
        sizes = tuple(
            tuple(
                (side if axis and side else batch) if size is None else size
                for axis, size in enumerate(shape)
            )
            for shape in shapes
        )
        if sizes not in tried:
            tried.add(sizes)
            generator = np.random.default_rng(0)
            made = {feed.name: _made_up(feed, shape, generator) for feed, shape in zip(missing, sizes)}
            yield [{**given, **made}[feed.name] for feed in feeds]


def _seconds(feeds: Sequence[Feed], first: Example, static: Sequence[bool]) -> Iterator[Example]:
    """The first example with more rows: in every free dimension if possible, else in the batch alone."""
    for other in (lambda size: size + 1 if size < 4 else size + 4, lambda size: 2 * size, None):
        example = []
        for feed, value, is_fixed in zip(feeds, first, static):
            for axis, size in enumerate(value.shape):
                if size and not is_fixed and (feed.shape is None or feed.shape[axis] is None):
                    is_channels = feed.shape is None and axis == value.ndim - 1 > 1
                    new = size + 1 if axis == 0 else other(size) if other and not is_channels else size
                    value = value.take(np.arange(new)[::-1] % size, axis)
            example.append(value)
        if any(a.shape != b.shape for a, b in zip(first, example)):
            yield example


def choose_examples(
    reference: Reference, feeds: Sequence[Feed], given: Mapping[str, np.ndarray]
) -> list[Example]:
    static, failure = [*map(is_static, reference.program.args)], None
    for feed, is_fixed in zip(feeds, static):
        if feed.name not in given and (is_fixed or feed.dtype is None or not feed.dtype.is_numeric):
            raise InvalidArgumentError(f"no value can be made up for the input {feed.name!r}; give --inputs")
    for first in _firsts(feeds, given):
        try:
            reference.shapes(first)
        except InvalidArgumentError as error:
            failure = failure or error
            continue
        for second in _seconds(feeds, first, static):
            with contextlib.suppress(OpError):
                reference.shapes(second)
                return [first, second]
        return [first]
    assert failure is not None
    if len(given) < len(feeds):
        failure.message += "; the inputs were made up, so give real ones with --inputs"
    raise failure
