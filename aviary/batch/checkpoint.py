"""What lets a job resume. It lies beside the output, in `.NAME.resume/`.

`job.json` has the format's version and what the results depend on; `parts/` is the journal. Once the
output is written the parts go, and `job.json` notes how the job ended.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from aviary.api.batches.journal import Journal
from aviary.api.wire.encoding import Json
from aviary.batch.files.location import Location
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.storage.store import StorageError
from aviary.weights.fetch import fetch, fetch_adapters
from aviary.weights.snapshot import ADAPTER, MODEL, Layout, fingerprint, metadata_names

VERSION = 1


def describe_model(config: ModelConfig) -> Json:
    """Defaults are left out, so that a version that adds a key can resume an older one's job."""
    engine = config.engine_config
    adapters = zip(engine.lora_adapters, fetch_adapters(engine, weights=False), strict=True)
    decisive = {"model_id", "model_init_kwargs", "generation"}
    return engine.model_dump(mode="json", include=decisive, exclude_defaults=True) | {
        "weights": _identify(engine.source, fetch(engine, weights=False), MODEL),
        "lora_adapters": {
            each.model_id: _identify(each.source, folder, ADAPTER) for each, folder in adapters
        },
        "max_input_length": engine.scheduler.policy.max_input_length,
        "max_total_tokens": engine.scheduler.policy.max_total_tokens,
    }


def _identify(source: str, folder: Path, layout: Layout) -> str:
    """A downloaded checkpoint's folder is named after its revision."""
    if folder != Path(source).expanduser():
        return folder.name
    digest = hashlib.sha256(fingerprint(folder, layout).encode())
    files = [path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file()]
    for name in metadata_names(sorted(str(path.relative_to(folder)) for path in files), layout):
        digest.update(name.encode() + (folder / name).read_bytes())  # The tokenizer and the template.
    return digest.hexdigest()[:16]


class JobCheckpoint:
    def __init__(self, output: Location, settings: Json, *, restart: bool) -> None:
        self._output, self._store = output, output.store
        self._folder = f".{output.stored_as}.resume"
        self._job = {"version": VERSION, "settings": json.loads(json.dumps(settings))}
        self.ending: Json | None = None  # If this very job has finished before.
        self._resumes = not restart and self._compare(self._read())

    def open_journal(self) -> Journal:
        if not self._resumes:
            self._store.delete_folder(f"{self._folder}/parts")
            self._store.write(f"{self._folder}/job.json", json.dumps(self._job).encode())
        return Journal(self._store, f"{self._folder}/parts")

    def finish(self, *, rows: int, failed_rows: int, size: int) -> None:
        ending = {"rows": rows, "failed_rows": failed_rows, "size": size}
        self._store.write(f"{self._folder}/job.json", json.dumps(self._job | {"ending": ending}).encode())
        with suppress(StorageError):  # The job is done all the same.
            self._store.delete_folder(f"{self._folder}/parts")

    def _read(self) -> Any:
        try:
            return json.loads(self._store.read(f"{self._folder}/job.json") or b"null")
        except ValueError:
            raise self._refusal("its record is damaged") from None

    def _compare(self, saved: Any) -> bool:
        """Return whether there are rows to resume from."""
        if saved is None:
            return False
        if not isinstance(saved, dict) or saved.get("version") != VERSION:
            raise self._refusal("another version of Aviary began it")
        before, now = saved["settings"], self._job["settings"]
        assert isinstance(now, dict)
        changed = sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
        if ending := saved.get("ending"):
            is_intact = self._store.size(self._output.stored_as) == ending["size"]
            self.ending = ending if is_intact and not changed else None
            return False
        if changed and self._store.names(f"{self._folder}/parts"):
            raise self._refusal(f"these have changed since it began: {', '.join(changed)}")
        return not changed

    def _refusal(self, cause: str) -> SetupError:
        return SetupError(
            f"{self._output.given} has an unfinished job, which cannot be resumed, as {cause}. "
            "Run it as before, choose another --output, or add --restart to discard its rows."
        )
