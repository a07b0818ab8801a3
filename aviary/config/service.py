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


def owner_of(key: ApiKey | None) -> str:
    return key.tenant if key else "everyone"


class _KeyEntry(KeyLimits):
    key: Name


def _bare_key(entry: Any) -> Any:
    # Read as left out, it would allow them all.
    if isinstance(entry, dict) and entry.get("models", ()) is None:
        raise ValueError("models is empty; list the models, or remove it to allow all")
    return {"key": entry} if isinstance(entry, str) else entry


class _KeyFile(Section):
    keys: Annotated[tuple[Annotated[_KeyEntry, BeforeValidator(_bare_key)], ...], Field(min_length=1)]


def _split_at_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


class ServiceOptions(Section):
    """What a Serve config may say as well as the command line."""

    cors_origins: Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)] = ()
    max_body_bytes: PositiveCount = 16_000_000
    keep_alive_s: PositiveAmount = 10
    routers: Annotated[PositiveCount, Field(le=64)] = 1
    state: Name | None = None  # A folder or an s3:// URI, for uploads, batches, responses and votes.
    max_upload_bytes: PositiveCount = 200_000_000
    log_format: Literal["text", "json"] = "text"
    strict_requests: bool = False
    image_hosts: Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)] = ()


class ServiceConfig(ServiceOptions):
    keys: tuple[ApiKey, ...] = ()
    grpc_port: Annotated[PositiveCount, Field(le=65535)] | None = None
    telemetry: dict[str, str] = Field(default_factory=dict, repr=False)  # OTEL_ variables, if traces are on.

    @property
    def state_location(self) -> str:
        return self.state or str(self.state_folder)

    @property
    def state_folder(self) -> Path:
        """Where state that needs a local disk goes. It may not exist yet."""
        if self.state and not self.state.startswith("s3://"):
            return Path(self.state)
        return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser() / "aviary"


def anchor_state(state: str | None) -> str | None:
    """Routers have other working directories."""
    if not state or state.startswith("s3://"):
        return state or None
    return str(Path(state).expanduser().resolve())


def read_telemetry() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.startswith("OTEL_") and value}

    def setting(name: str) -> str | None:
        return variables.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", variables.get(f"OTEL_EXPORTER_OTLP_{name}"))

    if not (endpoint := setting("ENDPOINT")) or variables.get("OTEL_TRACES_EXPORTER") == "none":
        return {}
    if setting("PROTOCOL") not in (None, "http/protobuf") or not endpoint.startswith(("http://", "https://")):
        raise SetupError(
            "Traces are sent as OTLP over HTTP. Set OTEL_EXPORTER_OTLP_ENDPOINT to a URL such as "
            "http://collector:4318, and OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or not at all."
        )
    return variables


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
