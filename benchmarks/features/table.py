"""The Markdown table."""

import traceback
from typing import NamedTuple

COLUMNS = ("Feature", "Interface", "Input", "Aviary", "Best peer", "Its time", "Ratio", "Notes")


class Row(NamedTuple):
    feature: str
    interface: str = ""
    input: str = ""
    seconds: float | None = None  # None if Aviary failed.
    peer: str = ""
    peer_seconds: float | None = None
    notes: tuple[str, ...] = ()

    def cells(self):
        ours = format_seconds(self.seconds) if self.seconds else "failed"
        theirs = format_seconds(self.peer_seconds) if self.peer_seconds else ""
        ratio = f"{self.peer_seconds / self.seconds:.2f}" if self.seconds and self.peer_seconds else ""
        return self.feature, self.interface, self.input, ours, self.peer, theirs, ratio, "; ".join(self.notes)


def format_seconds(seconds):
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def describe(error):
    """Return the start of an error's message, for a cell."""
    return (str(error) or type(error).__name__)[:160]


class Table:
    """Prints each row as it comes, so that a later failure loses none."""

    def __init__(self):
        self.has_failure = False
        _print_line(COLUMNS)
        _print_line(["---"] * len(COLUMNS))

    def print_rows(self, feature, measure):
        """Print the rows that `measure` yields. If it raises, print a failed row for `feature`."""
        try:
            for row in measure():
                self._print(row)
        except Exception as error:
            traceback.print_exc()
            self._print(Row(feature, notes=(describe(error),)))

    def _print(self, row):
        self.has_failure |= row.seconds is None
        _print_line(row.cells())


def _print_line(cells):
    one_line = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
    print(f"| {' | '.join(one_line)} |", flush=True)
