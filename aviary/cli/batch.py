"""`aviary batch`: its parameters, its progress and its summary."""

import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, redirect_stdout, suppress
from typing import Any

from pydantic_core import from_json
from tqdm import tqdm

from aviary.batch.job import BatchJob, Progress, run_job
from aviary.cli.console import note, printable, say, say_json
from aviary.errors import InvalidRequest, SetupError

_LINE_PERIOD_S = 5
_SOME_ROWS_FAILED, _INTERRUPTED = 3, 130  # Exit statuses. 2 is a usage error.


def read_parameters(named: Mapping[str, Any], pairs: Sequence[str]) -> dict[str, Any]:
    """Merge the flags that are set and the `--param NAME=VALUE` pairs into request parameters.

    A value is read as JSON, or else as text. Raise InvalidRequest for a malformed or repeated one.
    """
    parameters = {name: value for name, value in named.items() if value is not None}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name:
            raise InvalidRequest(f"--param {pair}: write NAME=VALUE, as in --param top_k=40.")
        if (name := name.replace("-", "_")) in parameters:
            raise InvalidRequest(f"The parameter {name} is given twice. Keep one.")
        try:
            parameters[name] = from_json(text, allow_inf_nan=False)
        except ValueError as error:
            if text.lstrip().startswith(("[", "{")):
                raise InvalidRequest(f"--param {name} is not valid JSON: {error}.") from None
            parameters[name] = text
    return parameters


class _Display:
    """A bar on a terminal, and a line now and then in a log. A closed pipe must not stop the job."""

    def __init__(self) -> None:
        """Set up a batch job's progress display. Its bar is created at the first update."""
        self._bar: Any = None
        self._shown, self._rows = 0.0, 0

    def note(self, text: str) -> None:
        """Print a message on standard error, above the progress bar if there is one."""
        with suppress(OSError):
            tqdm.write(printable(text), sys.stderr)

    def show(self, progress: Progress) -> None:
        """Update the progress bar, or without a terminal print a line every few seconds."""
        details = f"{progress.failed_rows:,} failed, {_rate(progress):,.0f} tokens/s"
        if self._bar is not None or sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(total=progress.rows, initial=progress.resumed_rows, unit="row", smoothing=0)
            self._bar.n = progress.saved_rows
            self._bar.set_postfix_str(details)
        elif progress.saved_rows > self._rows and time.monotonic() - self._shown >= _LINE_PERIOD_S:
            self._shown, self._rows = time.monotonic(), progress.saved_rows
            self.note(f"{progress.saved_rows:,} of {progress.rows:,} rows saved, {details}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _rate(progress: Progress) -> float:
    """Return the output tokens per second, or for embeddings the input tokens."""
    tokens = progress.output_tokens or progress.input_tokens
    return tokens / progress.generating_s if progress.generating_s else 0


def run_batch(job: BatchJob, *, as_json: bool) -> None:
    """Run an offline batch job with a progress display, and print its summary.

    Exit 3 if some rows failed, 1 if all did, and 130 if it was interrupted.
    """
    began = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with closing(_Display()) as display, redirect_stdout(sys.stderr):  # Ray prints its warnings there.
            ended = run_job(job, display)
    except (KeyboardInterrupt, SystemExit):  # Ray turns SIGTERM into SystemExit.
        note("Stopped. The finished rows are saved; run the same command again to go on.")
        raise SystemExit(_INTERRUPTED) from None
    except OSError as error:
        raise SetupError(f"{error.filename or 'A temporary file'}: {error.strerror}.") from None
    seconds = time.monotonic() - began
    if as_json:
        counts = ("rows", "failed_rows", "resumed_rows", "input_tokens", "output_tokens")
        times = {
            "seconds": seconds,
            "generating_seconds": ended.generating_s,
            "tokens_per_second": _rate(ended),
        }
        summary = {name: getattr(ended, name) for name in counts} | {n: round(t, 2) for n, t in times.items()}
        say_json({"ok": not ended.failed_rows, "output": job.output, **summary})
    else:
        rows = f"{ended.rows:,} rows, {ended.failed_rows:,} failed, {ended.resumed_rows:,} resumed"
        say(f"{job.output}: {rows}.")
        tokens = f"{ended.input_tokens:,} tokens in and {ended.output_tokens:,} out"
        say(f"{tokens}, at {_rate(ended):,.0f} tokens/s. It took {seconds:,.0f} s.")
    if ended.failed_rows:
        note(f"{ended.failed_rows:,} of the rows failed. Each has its line and the cause under `error`.")
        raise SystemExit(1 if ended.failed_rows == ended.rows else _SOME_ROWS_FAILED)
