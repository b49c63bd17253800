"""Records of comma-separated values, in TensorFlow's dialect of RFC 4180."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxops.errors import InvalidArgumentError
from jaxops.formats.numbers import parse_numbers
from jaxops.formats.streams import Reader, extended
from jaxops.schema.tensors import object_array


class CsvParser:
    """Turns records into typed columns.

    defaults: for each column an array of its type, with one value, or with none if it is required.
    selected: the rising numbers of the columns to read; with none, all.
    """

    def __init__(
        self,
        defaults: Sequence[np.ndarray],
        delimiter: bytes = b",",
        quotes: bool = True,
        na_value: bytes = b"",
        selected: Sequence[int] = (),
    ) -> None:
        if len(delimiter) != 1:
            raise InvalidArgumentError(f"the delimiter {delimiter!r} is not one byte")
        rising = all(a < b for a, b in itertools.pairwise([-1, *selected]))
        if selected and not (rising and len(selected) == len(defaults)):
            raise InvalidArgumentError(f"select_cols = {list(selected)} must rise, with one for each default")
        if any(default.ndim > 1 or default.size > 1 for default in defaults):
            raise InvalidArgumentError("each default must be a scalar, or a vector of at most one value")
        self.defaults, self.delimiter, self.na_value, self.selected = defaults, delimiter, na_value, selected
        special, comma = rb'\r\n"' if quotes else rb"\r\n", re.escape(delimiter)
        quoted = rb'"((?:[^"]|"")*+)"' if quotes else rb"((?!))"
        self._is_special = re.compile(b"[%s]" % special).search
        # In a file, a quoted field ends only at a quote that a delimiter or a line end follows.
        runs = rb'"(?:[^"]++|""|"(?![%s\r\n]|\Z))*+"?|' % comma if quotes else b""
        field = rb"(?:%s[^%s\r\n]*+)" % (runs, comma)
        self.record = re.compile(rb"(%s(?:%s%s)*+)(?:\r\n?|\n|\Z)" % (field, comma, field)).match
        self._field = re.compile(
            rb"[\r\n]*+(?:%s|([^%s%s]*+))(?:%s|\Z)" % (quoted, special, comma, comma)
        ).match

    def fields(self, record: bytes) -> list[bytes]:
        """The selected fields of one record, unquoted."""
        if not self._is_special(record):
            found = record.split(self.delimiter) if record else []
        else:
            found, position = [], 0
            last = len(record.rstrip(b"\r\n"))  # line ends may stand before a field, or in place of one
            while position < last and not (self.selected and len(found) > self.selected[-1]):
                match = self._field(record, position)
                if not match:
                    raise InvalidArgumentError(
                        f"field {len(found)} of {record[:100]!r} holds a stray quote or line end; "
                        "quote the whole field and double the quotes inside it"
                    )
                found.append(match[2] if match[1] is None else match[1].replace(b'""', b'"'))
                position = match.end()
            found += [b""] * record.endswith(self.delimiter)
        return [found[at] for at in self.selected if at < len(found)] if self.selected else found

    def fields_in_file(self, record: bytes) -> list[bytes]:
        """As `fields`, by CSVDataset's rules: an empty line is one empty field."""
        return self.fields(record) if record else [b""][: not self.selected or not self.selected[0]]

    def columns(self, rows: Sequence[Sequence[bytes]]) -> list[np.ndarray]:
        """A vector for each column, from the fields of each record."""
        wanted = len(self.defaults)
        for number, row in enumerate(rows):
            if len(row) != wanted:
                raise InvalidArgumentError(f"record {number} has {len(row)} fields, expected {wanted}")
        texts = zip(*rows) if rows else [()] * wanted
        return [self._column(number, column) for number, column in enumerate(texts)]

    def _column(self, number: int, texts: Sequence[bytes]) -> np.ndarray:
        default, present = self.defaults[number], None
        if b"" in texts or self.na_value in texts:
            present = [text not in (b"", self.na_value) for text in texts]
            if not default.size:
                raise InvalidArgumentError(
                    f"field {number} is required, but record {present.index(False)} lacks it"
                )
            texts = list(itertools.compress(texts, present))
        try:
            values = object_array(texts) if default.dtype == object else parse_numbers(texts, default.dtype)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"field {number}: {error.message}") from None
        if present is None:
            return values
        column = default.ravel().repeat(len(present))
        column[present] = values
        return column


class CsvReader(Reader):
    """The records of a file, each ended by LF, CRLF or CR. A quoted field may hold line ends."""

    def __init__(self, *where: Any, parser: CsvParser) -> None:
        super().__init__(*where)
        self._record = parser.record

    def __iter__(self) -> Iterator[bytes]:
        source, data, at, more = self._chunks(), b"", 0, True
        while more or at < len(data):
            match = self._record(data, at)
            assert match is not None
            if more and match.end() == len(data):  # it may go on in the next chunk
                held = len(data) - at
                data, at = extended(data[at:], source, 2 * held + 1), 0
                more = len(data) > held
                continue
            self.offset += match.end() - at
            at = match.end()
            yield match[1]
