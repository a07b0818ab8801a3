"""Settings of the whole service, as opposed to one model: keys, limits and routers."""

import os
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from aviary.config.base import PositiveAmount, PositiveCount, Section
from aviary.config.document import read_document
from aviary.config.schema import Name
from aviary.config.validate import restore_text, validate
from aviary.errors import SetupError

_KEY_VARIABLES = ("AVIARY_API_KEYS", "AVIARY_API_KEY")


class KeyLimits(Section):
    name: Name | None = None  # For the file's readers.
    models: tuple[Name, ...] | None = None
    requests_per_minute: PositiveCount | None = None
    tokens_per_minute: PositiveCount | None = None


class ApiKey(KeyLimits):
    """Only a key's digest leaves the process that read it."""

    digest: bytes

    @property
    def tenant(self) -> str:
        return sha256(self.digest).hexdigest()[:16]


class _KeyEntry(KeyLimits):
    key: Name


def _bare_key(entry: Any) -> Any:
    if (
        isinstance(entry, dict) and entry.get("models", ()) is None
    ):  # Read as left out, it would allow them all.
        raise ValueError("models is empty; list the models, or remove it to allow all")
    return {"key": entry} if isinstance(entry, str) else entry


class _KeyFile(Section):
    keys: Annotated[tuple[Annotated[_KeyEntry, BeforeValidator(_bare_key)], ...], Field(min_length=1)]


class ServiceConfig(Section):
    keys: tuple[ApiKey, ...] = ()
    cors_origins: tuple[str, ...] = ()
    max_body_bytes: PositiveCount = 16_000_000
    keep_alive_s: PositiveAmount = 10
    routers: PositiveCount = 1
    state: Name | None = None  # A folder or an s3:// URI, for uploads, batches and votes.
    max_upload_bytes: PositiveCount = 200_000_000
    grpc_port: Annotated[PositiveCount, Field(le=65535)] | None = None
    log_format: Literal["text", "json"] = "text"

    @property
    def state_folder(self) -> Path:
        """Where state that needs a local disk goes. It may not exist yet."""
        if self.state and not self.state.startswith("s3://"):
            return Path(self.state)
        return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser() / "aviary"


def digest_key(key: bytes) -> bytes:
    return sha256(key).digest()


def load_keys(path: Path | None) -> tuple[ApiKey, ...]:
    """Read the keys of the environment and of a file. A key in both gets the file's limits."""
    texts = [key.strip() for name in _KEY_VARIABLES for key in os.environ.get(name, "").split(",")]
    keys = {text: ApiKey(digest=digest_key(text.encode())) for text in texts if text}
    if path:
        document = read_document(path, is_secret=True)
        for place in list(document.spellings):
            if place[:-1] == ("keys",):  # A key of digits is text.
                restore_text(document, place)
        seen = set()
        for index, entry in enumerate(validate(document, _KeyFile).keys):
            if entry.key in seen:
                raise SetupError(f"{document.place(('keys', index))}: this key is already listed; keep one")
            seen.add(entry.key)
            keys[entry.key] = ApiKey(
                digest=digest_key(entry.key.encode()), **entry.model_dump(exclude={"key"})
            )
    return tuple(keys.values())
