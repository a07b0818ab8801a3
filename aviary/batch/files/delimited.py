"""Reads CSV as spreadsheets save it, with any common delimiter, and with titles above the header."""

import csv
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from aviary.batch.files.columns import find_columns, no_such_column
from aviary.errors import InvalidRequest
from aviary.rows.lines import Line
from aviary.rows.requests import InputEntry

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # For a table of one column, in which a comma is part of the prompt.
_HEADER_WITHIN = 20  # How many lines are searched for the header.
_SNIFFED_LENGTH = 10_000


class Header(NamedTuple):
    line: Line
    delimiter: str

    @property
    def names(self) -> list[str]:
        """The column names."""
        return self.split(self.line)

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows the delimiter, and so is no part of a cell."""
        return f"{self.delimiter} " in self.line.text

    @property
    def is_bare(self) -> bool:
        """Whether the header line is tab-separated with no quotes, so that its table may not use quoting."""
        return self.delimiter == "\t" and '"' not in self.line.text

    def split(self, line: Line) -> list[str]:
        """Split a line into its stripped cells. A malformed line gives none."""
        with suppress(csv.Error):
            cells = next(csv.reader([line.text], delimiter=self.delimiter, skipinitialspace=True), [])
            return [cell.strip() for cell in cells]
        return []

    def has_any(self, wanted: Sequence[str]) -> bool:
        """Return whether the header has any of the wanted columns, in any case."""
        return bool(find_columns(self.names, wanted))

    def count_filled(self, line: Line) -> int:
        """Count a line's non-empty cells."""
        return sum(map(bool, self.split(line)))


def _sniff(line: Line) -> Iterator[Header]:
    """Yield the ways to read a line as a header of several columns, the likeliest first."""
    # Sniffer's search for a quote character can take minutes, so it is shown none.
    sample, delimiters = line.text[:_SNIFFED_LENGTH].replace('"', "").replace("'", ""), _DELIMITERS
    with suppress(csv.Error):
        while delimiter := csv.Sniffer().sniff(sample, delimiters).delimiter:
            if len((header := Header(line, delimiter)).names) > 1:
                yield header
            delimiters = delimiters.replace(delimiter, "")


def find_header(lines: Sequence[Line], wanted: Sequence[str]) -> Header | None:
    """Find a CSV file's header line and delimiter among its first lines, or return None.

    The header is the first line that names a `wanted` column, and has only narrower lines, such as titles,
    above it.
    """
    if not (lines := [line for line in lines if not line.is_blank and not line.text.startswith("sep=")]):
        return None
    if (single := Header(lines[0], _NO_DELIMITER)).has_any(wanted):
        # One column, unless this line is a title, as "Messages" may be, and a wider table follows.
        for header in _sniff(lines[1]) if len(lines) > 2 else ():
            if header.has_any(wanted) and len(header.split(lines[2])) == len(header.names):
                return header
        return single
    for at, line in enumerate(lines):
        for header in _sniff(line):
            width = max(header.count_filled(line), 2)  # A title is narrower than a row.
            if header.has_any(wanted) and all(header.count_filled(above) < width for above in lines[:at]):
                return header
    return None


def read_table(lines: Iterator[Line], wanted: Sequence[str]) -> Iterator[InputEntry]:
    """Find a CSV file's header and delimiter, and yield each row, or its error.

    Blank rows and repeated headers are skipped. Raise if no column is `wanted`, or two have the same name.
    """
    if not (top := list(islice((line for line in lines if not line.is_blank), 1))):
        return
    top += islice(lines, _HEADER_WITHIN)
    csv.field_size_limit(top[0].limit)
    if not (header := find_header(top, wanted)):
        raise no_such_column(wanted, next(_sniff(top[0]), Header(top[0], _NO_DELIMITER)).names)
    names, start = header.names, header.line.number
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InvalidRequest(f"line {start}: two columns are named {repeated[0]!r}. Rename one.")
    body = chain((line for line in top if line.number > start), lines)
    for number, cells in _records(body, header):
        if isinstance(cells, InvalidRequest):
            yield InputEntry(number, {}, cells)
        elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != names:
            yield _entry(number, cells, names, header.delimiter)


def _entry(number: int, cells: list[str], names: list[str], delimiter: str) -> InputEntry:
    """Return the CSV row on line `number` as a dict by column name, or an error if it has extra cells."""
    if any(cell.strip() for cell in cells[len(names) :]):
        problem = f"The row has {len(cells)} cells, and the header {len(names)}."
        return InputEntry(number, {}, InvalidRequest(f"{problem} Quote cells that have a {delimiter!r}."))
    padded = zip(names, chain(cells, [""] * len(names)), strict=False)
    values = {name or f"column_{n}": cell for n, (name, cell) in enumerate(padded, 1) if name or cell}
    return InputEntry(number, values)


def _records(lines: Iterator[Line], header: Header) -> Iterator[tuple[int, list[str] | InvalidRequest]]:
    """Yield each row's line number, and its cells or its error.

    A quote that is never closed spoils only its own line: those that it swallowed are read again.
    (pyarrow.csv has no strict mode, and would join them into one prompt in silence.)
    """
    again: deque[Line] = deque()
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        """Yield text lines to the CSV reader, and collect the current row's in `taken`.

        Lines that an unclosed quote had swallowed come first, to be parsed again.
        """
        while line := again.popleft() if again else next(lines, None):
            if taken or not line.is_blank:
                taken.append(line)
                yield f"{line.checked()}\n"

    while True:
        try:
            for cells in csv.reader(
                texts(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
            ):
                yield taken[0].number, cells
                taken.clear()
            return
        except InvalidRequest as error:
            yield taken[0].number, error
        except csv.Error as error:
            yield taken[0].number, _without_quoting(taken, header, str(error))
            again.extendleft(reversed(taken[1:]))
        taken.clear()


def _without_quoting(taken: Sequence[Line], header: Header, fault: str) -> list[str] | InvalidRequest:
    """Recover a row that the CSV parser rejected with `fault`, or return the error to report for it.

    `taken` has the row's lines. In a tab-separated table without quoting, a cell may well begin with a
    quotation, so the line is split at tabs and its cells are returned.
    """
    cells = taken[0].text.split("\t")
    is_closed_early = len(taken) == 1 and "expected after" in fault
    if header.is_bare and is_closed_early and not any(cell.count('"') % 2 for cell in cells):
        return cells
    cause = "a cell is too long" if "field limit" in fault else "its quotes do not pair up"
    return InvalidRequest(
        f'The row is not valid CSV: {cause}. Quote a whole cell, and write a " inside it twice.'
    )
