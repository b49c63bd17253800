"""Regular expressions, on RE2 as in TensorFlow."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops.errors import InvalidArgumentError
from jaxops.kernels import kernel
from jaxops.kernels.strings.elements import STRINGS, mapped, one
from jaxops.kernels.traits import ITEMWISE, KEEPS_SHAPE

# What RE2 steps over after an empty match: one character (surrogates too), else one byte.
_CHARACTER = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|(?:\xe0[\xa0-\xbf]|[\xe1-\xef][\x80-\xbf])[\x80-\xbf]"
    rb"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2}|.|",
    re.DOTALL,
)
# A class that lists ASCII characters and ranges of them, such as the punctuation that Keras strips.
_ASCII_CLASS = re.compile(rb"\[(?!\^)(?:[^][\\\x80-\xff]|\\[ -/:-@\[-`{-~dfnrstvw])+\]")
_BYTES_WORTH_A_CALL = 300


@functools.lru_cache(256)
def compiled(pattern: bytes) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidArgumentError(f"the pattern {pattern!r} is not valid: {error}") from None


def _translation(regex: Any, rewrite: bytes) -> Callable[[bytes], bytes] | None:
    """A table lookup, where each match is one ASCII character that is dropped or replaced by one byte."""
    if len(rewrite) > 1 or rewrite == b"\\" or not _ASCII_CLASS.fullmatch(regex.pattern):
        return None
    members = bytes(code for code in range(128) if regex.fullmatch(bytes([code])))
    if rewrite:
        return operator.methodcaller("translate", bytes.maketrans(members, rewrite * len(members)))
    return operator.methodcaller("translate", None, members)


class _Rewriter:
    """RE2's Replace and GlobalReplace, which differ from Python's `sub` on empty matches and bad escapes."""

    def __init__(self, pattern: bytes, rewrite: bytes) -> None:
        self.regex = compiled(pattern)
        self.parts: list[bytes | int] = []
        self.well_formed = True  # the parts end at the first bad escape
        highest = 0
        for text, escape in re.findall(rb"([^\\]+)|(\\.?)", rewrite, re.DOTALL):
            group = int(escape[1:]) if escape[1:].isdigit() else None
            highest = max(highest, group or 0)
            self.well_formed &= group is not None or escape in (b"", b"\\\\")
            if self.well_formed:
                self.parts.append(text or escape[1:] if group is None else group)
        self.applies = highest <= self.regex.groups
        self._translate = _translation(self.regex, rewrite)

    def _expanded(self, match: Any) -> bytes:
        return b"".join([part if isinstance(part, bytes) else match[part] or b"" for part in self.parts])

    def first(self, text: bytes) -> bytes:
        match = self.well_formed and self.regex.search(text)
        return text[: match.start()] + self._expanded(match) + text[match.end() :] if match else text

    def every(self, text: bytes) -> bytes:
        pieces, position, last_end = [], 0, -1
        while position <= len(text) and (match := self.regex.search(text, position)):
            start, end = match.span()
            if start == end == last_end:
                step = _CHARACTER.match(text, position)[0]  # type: ignore[index]
                pieces.append(step)
                position += len(step) or 1
            else:
                pieces += text[position:start], self._expanded(match)
                position = last_end = end
        return b"".join([*pieces, text[position:]])

    def every_in(self, texts: np.ndarray) -> np.ndarray:
        """Arrow runs RE2's own loop with the GIL released, but it compiles the pattern anew in each call."""
        if self._translate:
            return mapped(self._translate, texts)
        items = texts.ravel().tolist()
        if sum(map(len, items)) + 16 * len(items) < _BYTES_WORTH_A_CALL + 4 * self.regex.programsize:
            return mapped(self.every, texts)
        import pyarrow
        import pyarrow.compute

        escaped = (x.replace(b"\\", b"\\\\") if isinstance(x, bytes) else b"\\%d" % x for x in self.parts)
        # As strings, unlike bytes, they are matched as UTF-8. A view does not check that they are.
        strings = pyarrow.array(items, pyarrow.large_binary()).view(pyarrow.large_string())
        try:
            found = pyarrow.compute.replace_substring_regex(strings, self.regex.pattern, b"".join(escaped))
        except pyarrow.ArrowInvalid:  # it puts the pattern in brackets, which an open \Q swallows
            return mapped(self.every, texts)
        return found.view(pyarrow.large_binary()).to_numpy(zero_copy_only=False).reshape(texts.shape)


_rewriter = functools.lru_cache(256)(_Rewriter)


@kernel("StaticRegexFullMatch", traits=ITEMWISE | KEEPS_SHAPE, host=STRINGS)
def static_full_match(input: np.ndarray, *, pattern: bytes) -> np.ndarray:
    matches = compiled(pattern).fullmatch
    return mapped(lambda text: matches(text) is not None, input, bool)


@kernel("RegexFullMatch", traits=ITEMWISE | KEEPS_SHAPE, host=STRINGS)
def full_match(input: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    return static_full_match(input, pattern=one(pattern, "pattern"))


@kernel("StaticRegexReplace", traits=ITEMWISE | KEEPS_SHAPE, host=STRINGS)
def static_replace(input: np.ndarray, *, pattern: bytes, rewrite: bytes, replace_global: bool) -> np.ndarray:
    rewriter = _rewriter(pattern, rewrite)
    if not rewriter.applies:
        return input
    return rewriter.every_in(input) if replace_global else mapped(rewriter.first, input)


@kernel("RegexReplace", traits=ITEMWISE | KEEPS_SHAPE, host=STRINGS)
def replace(
    input: np.ndarray, pattern: np.ndarray, rewrite: np.ndarray, *, replace_global: bool
) -> np.ndarray:
    return static_replace(
        input, pattern=one(pattern, "pattern"), rewrite=one(rewrite, "rewrite"), replace_global=replace_global
    )
