"""Stores the state that lets a job resume, beside its output, in `.NAME.resume/`.

`job.json` has the format's version and what the results depend on; `parts/` is the journal. Once the
output is written the parts go, and `job.json` notes how the job ended.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from aviary.batch.files.location import Location
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.rows.journal import Journal
from aviary.storage.checksums import add_checksum, file_checksum, verify_checksum_if_any
from aviary.storage.store import Damaged, StorageError
from aviary.weights.fetch import fetch, fetch_adapters
from aviary.weights.snapshot import ADAPTER, GGUF_INDEX, MODEL, Layout, fingerprint, metadata_names

VERSION = 2


def describe_model(config: ModelConfig) -> dict[str, Any]:
    """Return the model's settings that affect answers, with identifiers of its weights and adapters.

    It may download the checkpoints' metadata. Defaults are left out, so that a version that adds a key can
    resume an older one's job.
    """
    engine = config.engine_config
    adapters = zip(engine.lora_adapters, fetch_adapters(engine, weights=False), strict=True)
    decisive = {"model_id", "model_init_kwargs", "generation"}
    return engine.model_dump(mode="json", include=decisive, exclude_defaults=True) | {
        "weights": _identify(engine.source, fetch(engine, weights=False), MODEL),
        "lora_adapters": {
            adapter.model_id: _identify(adapter.source, folder, ADAPTER) for adapter, folder in adapters
        },
        "max_input_length": engine.scheduler.policy.max_input_length,
        "max_total_tokens": engine.scheduler.policy.max_total_tokens,
    }


def _identify(source: str, folder: Path, layout: Layout) -> str:
    """Return a string that identifies a checkpoint's contents, so that a resumed job notices a change.

    It is the revision if `source` was downloaded into `folder`, or a digest of a local or GGUF one's files.
    `layout` says whether they are a model's or an adapter's.
    """
    if folder != Path(source).expanduser() and not (folder / GGUF_INDEX).is_file():
        return folder.name  # A downloaded checkpoint's folder is named after its revision.
    digest = hashlib.sha256(fingerprint(folder, layout).encode())
    files = [path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file()]
    for name in metadata_names(sorted(str(path.relative_to(folder)) for path in files), layout):
        digest.update(name.encode() + (folder / name).read_bytes())  # The tokenizer and the template.
    return digest.hexdigest()[:16]


def first_version_names(config: ModelConfig) -> dict[str, str]:
    """Return {old id: current id} for a GGUF model's weights, or {} for any other model.

    Version 1 of job.json identified GGUF weights differently. The mapping lets such a job resume.
    """
    folder = fetch(config.engine_config, weights=False)
    if not (folder / GGUF_INDEX).is_file():
        return {}
    files = [link.readlink() for link in sorted(folder.glob("*.gguf"), key=lambda link: int(link.stem))]
    stamps = repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    return {hashlib.sha256(stamps.encode()).hexdigest()[:16]: _identify("", folder, MODEL)}


class _Output(msgspec.Struct):
    """An output file that a job has written."""

    rows: int
    failed_rows: int
    size: int
    crc32: int | None = None  # Version 1 has none.


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    settings: dict[str, Any]
    ending: _Output | None = None  # Set once the job has finished.
    replaces: list[_Output] = []  # What an unfinished job may find at its output's path, and replace.


class JobCheckpoint:
    """Decides whether a job is new, resumes or has finished, and keeps it from replacing others' results."""

    def __init__(
        self,
        output: Location,
        settings: dict[str, Any],
        *,
        restart: bool,
        overwrite: bool,
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        """Decide whether the batch job that writes `output` is new, resumes or has already finished.

        Raise SetupError if `settings` have changed while rows are saved, unless `restart` discards those, or
        if the output would replace a file that this job did not write, unless `overwrite`. `renamed` maps an
        older release's id for the weights to the current one.
        """
        self._output, self._store, self._overwrite = output, output.store, overwrite
        self._record_name = f".{output.stored_as}.resume/job.json"
        self._parts = f".{output.stored_as}.resume/parts"
        self._record = _Record(VERSION, json.loads(json.dumps(settings)))
        self._resumes = False
        self.ending: _Output | None = None  # Set if this job has finished, and its output is intact.
        saved = self._read_record(may_discard=restart)
        if saved and saved.version == 1 and renamed and saved.settings.get("weights") in renamed:
            saved.settings["weights"] = renamed[saved.settings["weights"]]
        if saved and restart:
            self._record.replaces = [*saved.replaces, *filter(None, [saved.ending])]
        elif saved and saved.ending:
            is_done = saved.settings == self._record.settings and self._output_is(saved.ending)
            self.ending = saved.ending if is_done else None
        elif saved:
            self._record.replaces, self._resumes = saved.replaces, self._can_resume(saved)
        if not self.ending:
            self._check_replaceable()

    def open_journal(self) -> Journal:
        """Return the journal of finished rows: the saved one if the job resumes, or else an empty one.

        A job that does not resume deletes any saved rows, and writes a new job.json.
        """
        if not self._resumes:
            self._store.delete_folder(self._parts)
            self._save_record()
        return Journal(self._store, self._parts)

    def finish(self, content: IO[bytes], journal: Journal) -> None:
        """Store `content` as the output, record the job as finished, and delete the saved rows.

        Raise SetupError if that would replace a file that this job did not write.
        """
        self._check_replaceable()  # A file may have appeared while the job ran.
        ending = _Output(journal.rows, journal.failed_rows, content.seek(0, 2), file_checksum(content))
        self._record.replaces.append(ending)  # So a job that is killed now will know the file as its own.
        self._save_record()
        self._store.put(self._output.stored_as, content)
        self._record.ending, self._record.replaces = ending, []
        self._save_record()
        with suppress(StorageError):  # The job is done all the same.
            self._store.delete_folder(self._parts)

    def _save_record(self) -> None:
        """Write job.json, with a checksum."""
        self._store.write(self._record_name, add_checksum(msgspec.json.encode(self._record)))

    def _read_record(self, *, may_discard: bool) -> _Record | None:
        """Return the earlier run's job.json, or None if it is missing, damaged or from a later version.

        If there is no usable one but finished rows are saved, raise SetupError, unless `may_discard`.
        """
        fault = "is missing"
        try:
            if (stored := self._store.read(self._record_name)) is not None:
                content = verify_checksum_if_any(self._record_name, stored)
                if (record := msgspec.json.decode(content, type=_Record)).version <= VERSION:
                    return record
                fault = "is from a later version of Aviary"
        except (Damaged, msgspec.DecodeError, UnicodeDecodeError):
            fault = "is damaged"
        if not may_discard and self._store.names(self._parts, limit=1):
            raise self._refusal(f"{self._record_name} {fault}")
        return None

    def _can_resume(self, saved: _Record) -> bool:
        """Return whether the settings are unchanged. Raise if they changed while rows are saved."""
        before, now = saved.settings, self._record.settings
        changed = sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
        if changed and self._store.names(self._parts, limit=1):
            raise self._refusal(f"these have changed since it began: {', '.join(changed)}")
        return not changed

    def _output_is(self, written: _Output) -> bool:
        """Return whether the file at the output's path has the size and checksum of `written`."""
        if self._store.size(self._output.stored_as) != written.size:
            return False
        with self._output.open() as file:
            return written.crc32 is None or written.crc32 == file_checksum(file)

    def _check_replaceable(self) -> None:
        """Raise SetupError if writing the output would destroy a file that this job did not write."""
        is_empty = not self._store.size(self._output.stored_as)
        if not (is_empty or self._overwrite or any(map(self._output_is, self._record.replaces))):
            raise SetupError(
                f"{self._output.given} exists, and is not what this job wrote. "
                "Move it, choose another --output, or add --overwrite to replace it."
            )

    def _refusal(self, cause: str) -> SetupError:
        """Return the error for an unfinished job that cannot be resumed because of `cause`."""
        return SetupError(
            f"{self._output.given} has an unfinished job, which cannot be resumed, as {cause}. "
            "Run it as before, choose another --output, or add --restart to discard its rows."
        )
