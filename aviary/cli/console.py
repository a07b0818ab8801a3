"""What the commands print. Results go to standard output, and everything else to standard error."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from aviary.errors import AviaryError


def printable(text: str) -> str:
    """Escape control characters, so that text from files and checkpoints cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def say(text: str) -> None:
    """Print a result on standard output, with control characters escaped."""
    print(printable(text), flush=True)


def note(text: str) -> None:
    """Print a message on standard error, with control characters escaped."""
    print(printable(text), file=sys.stderr, flush=True)


def say_json(body: object) -> None:
    """Print a result as indented JSON on standard output."""
    print(json.dumps(body, indent=2))


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table on standard output, with control characters escaped."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, console = Table(box=box.SIMPLE_HEAD, pad_edge=False), Console()
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable("" if cell is None else str(cell))) for cell in row))
    console.width = console.width if console.is_terminal else 200
    console.print(table)


@contextmanager
def reporting_errors(*, as_json: bool = False) -> Iterator[None]:
    """Print an AviaryError from the block on standard error, and `as_json` as a result too. Then exit 1."""
    try:
        yield
    except AviaryError as error:
        if as_json:
            say_json({"ok": False, "error": str(error)})
        note(f"Error: {error}")
        raise SystemExit(1) from None


class Narrator:
    """Prints what each replica is doing, as it changes."""

    _PROGRESS_PERIOD_S = 2

    def __init__(self, known: dict[str, Any] | None = None) -> None:
        """Set up the printing of replicas' state changes.

        The replicas in `known`, an earlier service status, are not announced while they stay ready.
        """
        models = known["models"].values() if known else ()
        self._last_printed = {
            replica["id"]: ("ready", 0.0) for model in models for replica in model["replicas"]
        }

    def __call__(self, status: dict[str, Any]) -> None:
        """Print each replica's changed state in a service's status. Progress lines are rate-limited."""
        previous, self._last_printed = self._last_printed, {}
        for model, description in status["models"].items():
            for replica in description["replicas"] + description["rollover_replicas"]:
                state, detail = replica["state"], replica["detail"]
                if state == "parked" and not detail:  # It has yet to be asked for.
                    continue
                line = (
                    detail
                    if detail and state in ("starting", "waiting")
                    else f"{state}. {detail}".strip(". ")
                )
                last, when = self._last_printed[replica["id"]] = previous.get(replica["id"], ("", 0.0))
                same_stage = line.partition(":")[0] == last.partition(":")[0]
                if line != last and not (same_stage and time.monotonic() - when < self._PROGRESS_PERIOD_S):
                    note(f"{model}: {line}")
                    self._last_printed[replica["id"]] = line, time.monotonic()
