"""`aviary batch`: from an input file to an output file, with every finished row saved on the way."""

import hashlib
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from filelock import FileLock, Timeout

from aviary.batch.checkpoint import JobCheckpoint, describe_model, first_version_names
from aviary.batch.files.columns import DEFAULT_COLUMNS
from aviary.batch.files.layouts import Layout
from aviary.batch.files.location import Location
from aviary.batch.files.output import output_format, write_output
from aviary.batch.files.source import Source
from aviary.batch.files.survey import choose_layout, count_rows
from aviary.cluster.job import JobCluster
from aviary.errors import InvalidRequest, SetupError
from aviary.machine import cache_folder
from aviary.offline.source import one_model
from aviary.rows.journal import Journal

if TYPE_CHECKING:
    from aviary.batch.instance import InstanceStatus
    from aviary.cluster.version import ModelVersion


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchJob:
    model: str
    input: str
    output: str
    parameters: Mapping[str, Any]
    instances: int = 1
    column: str | None = None
    chat: bool = False
    encoding: str | None = None
    restart: bool = False
    overwrite: bool = False
    address: str | None = None


@dataclass(slots=True, kw_only=True)
class Progress:
    """A job's progress. Rows count over all runs; tokens and seconds only over this one."""

    rows: int
    saved_rows: int
    failed_rows: int
    resumed_rows: int
    input_tokens: int = 0
    output_tokens: int = 0
    generating_s: float = 0  # Since the first engine was ready.


class Watcher(Protocol):
    """Receives a job's messages and progress, to show them to the user."""

    def note(self, text: str) -> None:
        """Show a one-line message."""

    def show(self, progress: Progress) -> None:
        """Show the job's latest progress."""


def run_job(job: BatchJob, watcher: Watcher) -> Progress:
    """Run or resume a job to its end, write its output, and return the final progress."""
    given, output = Location(job.input), Location(job.output)
    output_kind = output_format(output)
    if given.absolute == output.absolute:
        raise InvalidRequest(f"{job.output} is the input too. Choose another --output.")
    config = one_model(job.model)
    with ExitStack() as files, ExitStack() as processes:
        files.enter_context(_sole_writer(output))
        cluster = JobCluster(job.address, processes)  # Its settings hold for S3 too.
        from aviary.batch.plan import plan_version

        with _naming_file_in_errors(given):
            columns = [job.column] if job.column else DEFAULT_COLUMNS
            source = files.enter_context(closing(Source(given, columns, job.encoding)))
        version = plan_version(config, cluster.capacity, job.instances, watcher.note)
        with _naming_file_in_errors(given):
            layout = choose_layout(source, version, job.parameters, job.column, job.chat, watcher.note)
            total = count_rows(source, layout, config, watcher.note)
        settings = {
            "input": source.digest,
            "input format": source.format,
            "--column": job.column,
            "--chat": job.chat,
            "--encoding": job.encoding,
        }
        settings |= describe_model(config) | {
            f"parameter {name}": value for name, value in job.parameters.items()
        }
        checkpoint = JobCheckpoint(
            output,
            settings,
            restart=job.restart,
            overwrite=job.overwrite,
            renamed=first_version_names(config),
        )
        if ending := checkpoint.ending:
            watcher.note("This job has already finished. Add --restart to run it again.")
            return Progress(rows=total, saved_rows=total, failed_rows=ending.failed_rows, resumed_rows=total)
        journal = files.enter_context(closing(checkpoint.open_journal()))
        for name in journal.damaged_parts:
            watcher.note(f"Note: {name} is damaged. The rows that it lost are answered again.")
        if output.store.size(output.stored_as):
            watcher.note(f"Note: {job.output} will be replaced when the job has finished.")
        reporter = _ProgressReporter(journal, total, watcher)
        if journal.rows < total:
            _generate(source, cluster, version, job.instances, layout, reporter)
        processes.close()
        with tempfile.TemporaryFile() as content:
            write_output(content, output_kind, source, layout, journal.records())
            checkpoint.finish(content, journal)
        return reporter.progress


class _ProgressReporter:
    """Turns the driver's reports into progress for the watcher."""

    def __init__(self, journal: Journal, total: int, watcher: Watcher) -> None:
        """Start from the journal's saved rows, out of `total`, and tell the watcher if the job resumes."""
        self.journal, self._watcher, self._before = journal, watcher, journal.usage
        self._began: float | None = None
        saved = journal.rows
        self.progress = Progress(
            rows=total, saved_rows=saved, failed_rows=journal.failed_rows, resumed_rows=saved
        )
        if saved:
            watcher.note(f"Resuming: {saved:,} of {total:,} rows were saved before.")

    def __call__(self, status: "InstanceStatus | None") -> None:
        """Announce an instance's new status, or with None show the progress after a save."""
        if status:
            self._watcher.note(f"Instance {status.instance}: {status.state}. {status.detail}".strip())
            self._began = self._began or (time.monotonic() if status.state == "ready" else None)
        elif self._began:
            self.progress = replace(
                self.progress,
                saved_rows=self.journal.rows,
                failed_rows=self.journal.failed_rows,
                input_tokens=self.journal.usage.input_tokens - self._before.input_tokens,
                output_tokens=self.journal.usage.output_tokens - self._before.output_tokens,
                generating_s=time.monotonic() - self._began,
            )
            self._watcher.show(self.progress)


def _generate(
    source: Source,
    cluster: JobCluster,
    version: "ModelVersion",
    count: int,
    layout: Layout,
    reporter: _ProgressReporter,
) -> None:
    """Start the cluster and `count` engines, and run and save the input's rows that are not saved yet."""
    from aviary.batch.driver import run_rows
    from aviary.batch.janitor import start_janitor
    from aviary.batch.plan import share_cores

    cluster.start()
    start_janitor()
    version = replace(version, config=share_cores(version, cluster.free_nodes(), count))
    rows = (row for row in layout.rows(source.entries()) if row.position not in reporter.journal)
    run_rows(rows, version, count, layout.record, reporter.journal, reporter)


@contextmanager
def _naming_file_in_errors(given: Location) -> Iterator[None]:
    """Prefix the input file's name to any InvalidRequest that is not about a parameter."""
    try:
        yield
    except InvalidRequest as error:
        raise error if error.param else InvalidRequest(f"{given.given}: {error}") from None


@contextmanager
def _sole_writer(output: Location) -> Iterator[None]:
    """Lock the output for the block, or raise SetupError if another job on this machine is writing it."""
    folder = cache_folder().absolute() / "batch-v1"
    path = folder / hashlib.sha256(output.absolute.encode(errors="replace")).hexdigest()[:32]
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(f"{path}.lock").acquire(timeout=0)
    except Timeout:
        raise SetupError(f"Another job is writing {output.given}. Wait for it, or stop it.") from None
    except OSError as error:
        raise SetupError(
            f"{folder}: {error.strerror}. Set AVIARY_CACHE to a folder that you can write."
        ) from None
    with lock:
        yield
