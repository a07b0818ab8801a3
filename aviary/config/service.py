"""Settings of the whole service, as opposed to one model: keys, limits and routers."""

import os
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from aviary.config.base import Integer, PositiveAmount, PositiveCount, Section
from aviary.config.document import MAX_BYTES, read_document
from aviary.config.schema import ModelConfig, Name
from aviary.config.validate import restore_text, validate
from aviary.errors import SetupError
from aviary.files import read_text

_KEY_VARIABLES = ("AVIARY_API_KEYS", "AVIARY_API_KEY")
_COMMENT = re.compile(r"#.*")
_NO_KEYS = re.compile(r'(\{\s*)?("?keys"?\s*:\s*(\[\s*\])?)?(\s*\})?')


def _read_moment(value: Any) -> str:
    """A day by itself lasts to its end."""
    text = str(value).strip()
    try:
        moment = datetime.fromisoformat(text) + timedelta(days=len(text) <= len("2030-01-31"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        raise ValueError("must be a day or a time, such as 2030-01-31 or 2030-01-31T12:00:00Z") from None


class KeyLimits(Section):
    name: Name | None = None  # For the log, and for the usage.
    models: tuple[Name, ...] | None = None
    requests_per_minute: PositiveCount | None = None
    tokens_per_minute: PositiveCount | None = None
    tokens_per_month: Annotated[Integer, Field(ge=1, lt=2**63)] | None = None
    expires: Annotated[str, BeforeValidator(_read_moment)] | None = None  # ISO 8601, in UTC.


class ApiKey(KeyLimits):
    """Only a key's digest leaves the process that read it."""

    digest: bytes

    @property
    def tenant(self) -> str:
        return sha256(self.digest).hexdigest()[:16]

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and datetime.fromisoformat(self.expires) <= datetime.now(UTC)

    @property
    def is_limited(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.tokens_per_month)


class Directory(NamedTuple):
    """What the managing commands have set."""

    keys: tuple[ApiKey, ...] = ()
    is_locked: bool = False  # A key was added once, so revoking the last one opens nothing.
    aliases: Mapping[str, Mapping[str, float]] = {}  # Each name's models, with their shares.

    def aliases_of(self, configs: Iterable[ModelConfig]) -> dict[str, Mapping[str, float]]:
        """These win over those that the models' files declare."""
        declared: dict[str, dict[str, float]] = {}
        for config in configs:
            for name, share in config.aliases.items():
                declared.setdefault(name, {})[config.model_id] = share
        return {**declared, **self.aliases}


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
    on_demand_gb: PositiveAmount | None = None
    image_hosts: Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)] = ()


class ServiceConfig(ServiceOptions):
    keys: tuple[ApiKey, ...] = ()  # At the start.
    key_file: Path | None = None  # It is watched.
    other_keys: tuple[ApiKey, ...] = ()  # Those that stay when the file changes.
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


def environment_keys(*more: str) -> tuple[ApiKey, ...]:
    texts = [key.strip() for name in _KEY_VARIABLES for key in os.environ.get(name, "").split(",")]
    return tuple(ApiKey(digest=digest_key(text.encode())) for text in dict.fromkeys([*texts, *more]) if text)


def read_key_file(path: Path, *, may_be_empty: bool = False) -> tuple[ApiKey, ...]:
    if may_be_empty and _NO_KEYS.fullmatch(_COMMENT.sub("", read_text(path, MAX_BYTES)).strip()):
        return ()
    document, keys = read_document(path, is_secret=True), {}
    for place in list(document.spellings):
        if place[:-1] == ("keys",):  # A key of digits is text.
            restore_text(document, place)
    for index, entry in enumerate(validate(document, _KeyFile).keys):
        if entry.key in keys:
            raise SetupError(f"{document.place(('keys', index))}: this key is already listed; keep one")
        keys[entry.key] = ApiKey(digest=digest_key(entry.key.encode()), **entry.model_dump(exclude={"key"}))
    return tuple(keys.values())


def load_keys(path: Path | None, others: tuple[ApiKey, ...] | None = None) -> tuple[ApiKey, ...]:
    """Read a file's keys, beside others or the environment's. A key in both gets the file's limits."""
    keys = (*(environment_keys() if others is None else others), *(read_key_file(path) if path else ()))
    return tuple({key.digest: key for key in keys}.values())


def key_settings(path: Path | None, others: tuple[ApiKey, ...]) -> dict[str, Any]:
    return {"keys": load_keys(path, others), "key_file": path and path.absolute(), "other_keys": others}
