"""Finds a column by its name, in any case."""

from collections.abc import Iterable, Sequence

from aviary.errors import InvalidRequest

DEFAULT_COLUMNS = ("prompt", "messages")

_MAX_LISTED = 20


def fold(name: str) -> str:
    """Return a column's name stripped and case-folded, for comparison."""
    return name.strip().casefold()


def find_columns(names: Iterable[str], wanted: Sequence[str]) -> dict[str, str]:
    """Map each wanted column that is in `names`, ignoring case and outer spaces, to its spelling there."""
    names = list(names)
    spellings = {fold(name): name for name in names}
    return {
        name: name if name in names else spellings[fold(name)] for name in wanted if fold(name) in spellings
    }


def no_such_column(wanted: Sequence[str], names: Iterable[str], option: str = "--column") -> InvalidRequest:
    """Return the error for a missing column, listing the columns that exist."""
    listed = ", ".join(repr(name[:40]) for name in list(names)[:_MAX_LISTED]) or "none"
    return InvalidRequest(
        f"there is no column {' or '.join(map(repr, wanted))}. The columns are: {listed}. "
        f"Name the one with the prompts in {option}."
    )
