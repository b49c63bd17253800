"""Help for mistyped names."""

import difflib
from collections.abc import Iterable

_LISTED = 8


def suggest(name: str, known: Iterable[str]) -> str:
    """A clause for the end of an error message: the near names, or all of them when they are few."""
    names = sorted(known)
    by_lower = {candidate.lower(): candidate for candidate in names}
    near = [by_lower[match] for match in difflib.get_close_matches(name.lower(), by_lower, n=3)]
    if near:
        return f"; did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return ""
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return f"; there is {', '.join(map(repr, names[:_LISTED]))}{more}"
