"""A job's input file, in any of its formats."""

import codecs
import gzip
import hashlib
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

import pyarrow as pa
from pyarrow import parquet

from aviary.batch.files.columns import find_columns
from aviary.batch.files.delimited import Header, find_header, read_table
from aviary.batch.files.location import Location
from aviary.errors import InvalidRequest
from aviary.rows.lines import Line, read_lines
from aviary.rows.requests import InputEntry, read_entries

MAX_ROW_LENGTH = 16_000_000
MAX_DOCUMENT_BYTES = 1_000_000_000  # A JSON array is held in memory.
CHUNK_ROWS = 1024

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"ARROW1": "an Arrow file",
}
_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*(?:csv|tsv|jsonl?|ndjson|te?xt|plaintext)?\s*", re.IGNORECASE)
_BETWEEN_VALUES = re.compile(r"[\s,\0\x1a]*")


class Source:
    """A job's input, read from a private copy so that the original may change meanwhile.

    `wanted` names the columns that may hold prompts.
    """

    def __init__(self, location: Location, wanted: Sequence[str], encoding: str | None) -> None:
        """Copy a batch job's input to a temporary file, hash it, and detect its format.

        `wanted` names the columns that may hold prompts. `encoding` is for text that is not Unicode.
        """
        self._wanted, self._encoding = wanted, encoding or "utf-8"
        try:
            "".encode(self._encoding)
        except LookupError:
            raise InvalidRequest(f"--encoding {encoding} is not known. Windows uses cp1252.") from None
        self._file = _copy(location)
        self.digest = hashlib.file_digest(self._file, "sha256").hexdigest()  # type: ignore[call-overload]
        self.format = self._detect(Path(location.name.lower().removesuffix(".gz")).suffix)

    def close(self) -> None:
        """Delete the private copy."""
        self._file.close()

    def entries(self) -> Iterator[InputEntry]:
        """Yield each input row from the start, with its line number, its cells by column, and any error.

        Prompt columns are matched in any case, and renamed to the spelling that the job asked for. A bare
        value, such as a line of text, goes under the first prompt column.
        """
        for line, value, error, _ in self._read():
            if not isinstance(value, dict):
                value = {self._wanted[0]: value}
            names = {
                spelt: name for name, spelt in find_columns(value, self._wanted).items() if spelt != name
            }
            yield InputEntry(
                line, {names.get(key, key): cell for key, cell in value.items()} if names else value, error
            )

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield a Parquet input's record batches."""
        try:
            yield from parquet.ParquetFile(self._file).iter_batches(CHUNK_ROWS)
        except (pa.ArrowException, OSError) as error:
            raise InvalidRequest(f"the Parquet file is damaged or cut short: {error}") from None

    def _lines(self) -> Iterator[Line]:
        """Yield the file's lines from its start, without any Markdown fence around them."""
        return _unfenced(read_lines(self._file, MAX_ROW_LENGTH, self._encoding))

    def _detect(self, suffix: str) -> str:
        """Return "parquet", "csv", "json", "jsonl" or "text", from the file's start and its suffix.

        Raise InvalidRequest for a known binary format, such as Excel's.
        """
        self._file.seek(0)
        start = self._file.read(8)
        if start.startswith(b"PAR1") or suffix == ".parquet":
            return "parquet"
        for signature, kind in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise InvalidRequest(f"this is {kind}. Save it as JSONL, JSON, CSV, Parquet or plain text.")
        if suffix in (".csv", ".tsv"):
            return "csv"
        top = list(islice((line for line in self._lines() if not line.is_blank), 2))
        if not top:
            return "text"
        opening, first = top[0].text.strip(), next(read_entries(top, allow_nan=True))
        is_object = isinstance(first.value, dict) and not first.error
        if suffix not in (".json", ".jsonl", ".ndjson") and not is_object and opening not in ("[", "{"):
            return "csv" if _is_table(find_header(top[:1], self._wanted)) else "text"
        if is_object or not opening.startswith(("[", "{")) or (len(top) > 1 and not first.error):
            return "jsonl"
        if suffix == ".json" or opening in ("[", "{"):
            return "json"
        with suppress(InvalidRequest):  # An array under the wrong name, or else a first line that is broken.
            if opening.startswith("[") and list(self._read_document()):
                return "json"
        return "jsonl"

    def _read(self) -> Iterator[InputEntry]:
        """Yield each row's value or error, as the file's format is parsed."""
        if self.format == "parquet":
            rows = (row for batch in self.batches() for row in batch.to_pylist())
            return (InputEntry(number, row) for number, row in enumerate(rows, 1))
        if self.format == "json":
            return self._read_document()
        if self.format == "jsonl":
            return read_entries(self._lines(), allow_nan=True)
        if self.format == "csv":
            return read_table(self._decodable_lines(), self._wanted)
        return (_text_entry(line) for line in self._decodable_lines() if not line.is_blank)

    def _decodable_lines(self) -> Iterator[Line]:
        """Yield the lines, and raise at one that cannot be decoded: the file has another encoding."""
        for line in self._lines():
            if not line.is_decoded:
                raise InvalidRequest(
                    f"line {line.number} is not valid {codecs.lookup(self._encoding).name.upper()}. Save the "
                    "file as UTF-8, or name its encoding, as in --encoding cp1252."
                )
            yield line

    def _read_document(self) -> Iterator[InputEntry]:
        """Yield the rows of a JSON array, or of consecutive JSON values that may span lines."""
        if self._file.seek(0, 2) > MAX_DOCUMENT_BYTES:
            raise InvalidRequest(f"a JSON file may have {MAX_DOCUMENT_BYTES:,} bytes. Use JSONL or Parquet.")
        lines = _unfenced(read_lines(self._file, MAX_DOCUMENT_BYTES, self._encoding))
        text = "\n".join(line.text for line in lines).rstrip().rstrip("\0\x1a").rstrip()
        at, end, number, counted = len(text) - len(text.lstrip()), len(text), 1, 0
        if text.startswith("[", at):
            if not text.endswith("]"):
                raise InvalidRequest("the JSON array has no closing bracket. The file may be cut short.")
            at, end = at + 1, end - 1
        decoder = json.JSONDecoder()
        while (at := _skip_separators(text, at)) < end:
            number, counted = number + text.count("\n", counted, at), at
            try:
                _, at = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                raise InvalidRequest(f"line {error.lineno} is not valid JSON: {error.msg}.") from None
            except (RecursionError, ValueError):
                raise InvalidRequest(f"line {number} is nested too deeply, or has a huge number.") from None
            yield from read_entries([Line(number, text[counted:at], MAX_ROW_LENGTH)], allow_nan=True)


def _unfenced(lines: Iterator[Line]) -> Iterator[Line]:
    """Yield the lines without a Markdown code fence around them, as a file copied from a chat may have.

    The opening fence becomes a blank line, so that line numbers hold.
    """
    top = next((line for line in lines if not line.is_blank), None)
    if not top:
        return
    yield from (top._replace(number=number, text="") for number in range(1, top.number))
    if not (opening := _FENCE.fullmatch(top.text)):
        yield top
        yield from lines
        return
    yield top._replace(text="")
    held: list[Line] = []  # A fence, and blank lines after it. It closes the file only if nothing follows.
    for line in lines:
        if not line.is_blank:
            yield from held
            held = []
        if held or line.text.strip() == opening[1]:
            held.append(line)
        else:
            yield line


def _is_table(header: Header | None) -> bool:
    """Return whether a text file's first line is a table's header, rather than a sentence.

    Excel saves a tab-separated table as .txt.
    """
    if not header or len(header.names) < 2:
        return False
    return header.delimiter == "\t" or not (header.is_spaced or any(" " in name for name in header.names))


def _skip_separators(text: str, at: int) -> int:
    """Return the position after any whitespace, commas and padding at `at`."""
    gap = _BETWEEN_VALUES.match(text, at)
    return gap.end() if gap else at


def _text_entry(line: Line) -> InputEntry:
    """Return a line of a plain text file as one prompt, or as an error if it is too long."""
    try:
        return InputEntry(line.number, line.checked().rstrip())
    except InvalidRequest as error:
        return InputEntry(line.number, {}, error)


def _copy(location: Location) -> IO[bytes]:
    """Copy the input to a temporary file, decompressing a .gz, and return that file rewound."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with location.open() as original:
        is_packed = location.name.lower().endswith(".gz")
        try:
            shutil.copyfileobj(gzip.GzipFile(fileobj=original, mode="rb") if is_packed else original, copy)
        except (OSError, EOFError, zlib.error) as error:
            raise InvalidRequest(f"the file cannot be read: {error}.") from None
    copy.seek(0)
    return copy
