"""Builds the error message for an unknown name."""

from collections.abc import Collection
from difflib import get_close_matches

_MAX_LISTED = 20
_PLURALS = {"model": "models", "key named": "keys", "team": "teams", "alias": "aliases"}


def unknown_name_message(kind: str, name: str, known: Collection[str]) -> str:
    """Return a message that there is no `kind` of this name, with the closest one or a list of all."""
    names = sorted(known)
    by_last_part = {candidate.rpartition("/")[2].lower(): candidate for candidate in names}
    spellings = by_last_part | {candidate.lower(): candidate for candidate in names}
    if nearest := get_close_matches(name.lower(), spellings, n=1):
        return f"There is no {kind} {name!r}. Did you mean {spellings[nearest[0]]!r}?"
    listed = ", ".join(names[:_MAX_LISTED] + ["..."] * (len(names) > _MAX_LISTED))
    return f"There is no {kind} {name!r}. The {_PLURALS.get(kind, 'names')} are: {listed or 'none'}."
