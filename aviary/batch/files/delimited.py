"""CSV, with whatever a spreadsheet puts between its cells and above its header."""

import csv
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from aviary.batch.files.columns import fold, no_such_column
from aviary.errors import InvalidRequest
from aviary.rows.lines import Line
from aviary.rows.requests import InputEntry

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # With one column there is no telling, and a comma is part of the prompt.
_HEADER_WITHIN = 20  # Lines.


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    is_spaced: bool  # A space follows each delimiter.
    is_bare: bool = False  # Tabs and no quotes, as scripts and databases write it.


def _cells(line: Line, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        row = next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True), [])
        return [cell.strip() for cell in row]
    return []


def _width(line: Line, delimiter: str) -> int:
    return sum(map(bool, _cells(line, delimiter)))


def find_header(lines: Sequence[Line], wanted: Sequence[str]) -> Header | None:
    """A line with a wanted name is the header only if those above it are too narrow to be rows."""
    lines = [line for line in lines if not line.is_blank and not line.text.startswith("sep=")]
    names = set(map(fold, wanted))
    is_single = bool(lines) and bool(names & set(map(fold, _cells(lines[0], _NO_DELIMITER))))
    for at, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = _cells(line, delimiter)
            if len(cells) < 2 or not names & set(map(fold, cells)):
                continue
            if any(_width(above, delimiter) >= max(_width(line, delimiter), 2) for above in lines[:at]):
                continue
            below = [len(_cells(row, delimiter)) for row in lines[at + 1 : at + 2]]
            if not is_single or (at == 1 and below == [len(cells)]):  # Then the first line was a title.
                is_bare = delimiter == "\t" and '"' not in line.text
                return Header(line.number, cells, delimiter, f"{delimiter} " in line.text, is_bare)
    return (
        Header(lines[0].number, _cells(lines[0], _NO_DELIMITER), _NO_DELIMITER, False) if is_single else None
    )


def read_table(lines: Iterator[Line], wanted: Sequence[str]) -> Iterator[InputEntry]:
    if not (top := list(islice((line for line in lines if not line.is_blank), 1))):
        return
    top += islice(lines, _HEADER_WITHIN)
    csv.field_size_limit(top[0].limit)
    if not (header := find_header(top, wanted)):
        delimiter = max(_DELIMITERS, key=top[0].text.count)
        raise no_such_column(wanted, [cell.strip(' "') for cell in top[0].text.split(delimiter)])
    if repeated := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise InvalidRequest(f"line {header.line}: two columns are named {repeated[0]!r}. Rename one.")
    body = chain((line for line in top if line.number > header.line), lines)
    for number, cells in _records(body, header):
        if isinstance(cells, InvalidRequest):
            yield InputEntry(number, {}, cells)
        elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header.names:
            yield _entry(number, cells, header)


def _entry(number: int, cells: list[str], header: Header) -> InputEntry:
    names = header.names
    if any(cell.strip() for cell in cells[len(names) :]):
        problem = f"The row has {len(cells)} cells, and the header {len(names)}."
        return InputEntry(
            number, {}, InvalidRequest(f"{problem} Quote cells that have a {header.delimiter!r}.")
        )
    padded = zip(names, chain(cells, [""] * len(names)), strict=False)
    values = {name or f"column_{n}": cell for n, (name, cell) in enumerate(padded, 1) if name or cell}
    return InputEntry(number, values)


def _records(lines: Iterator[Line], header: Header) -> Iterator[tuple[int, list[str] | InvalidRequest]]:
    """A quote that is never closed spoils only its own line: those that it swallowed are read again."""
    again: deque[Line] = deque()
    taken: list[Line] = []

    def texts() -> Iterator[str]:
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
    """In a bare table, a cell may be: "Hi," she said."""
    cells = taken[0].text.split("\t")
    is_closed_early = len(taken) == 1 and "expected after" in fault
    if header.is_bare and is_closed_early and not any(cell.count('"') % 2 for cell in cells):
        return cells
    cause = "a cell is too long" if "field limit" in fault else "its quotes do not pair up"
    return InvalidRequest(
        f'The row is not valid CSV: {cause}. Quote a whole cell, and write a " inside it twice.'
    )
