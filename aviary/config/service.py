"""Settings of the whole service, as opposed to one model: keys, teams, limits and routers."""

import os
import secrets
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from aviary.addresses import url_of
from aviary.config.base import Integer, Money, PositiveAmount, PositiveCount, Section
from aviary.config.schema import ModelConfig, Name
from aviary.errors import SetupError

ADMIN_VARIABLE, ADMIN_READ_VARIABLE = "AVIARY_ADMIN_KEY", "AVIARY_ADMIN_READ_KEY"
_KEY_VARIABLES = ("AVIARY_API_KEYS", "AVIARY_API_KEY")
SECRET_VARIABLES = (*_KEY_VARIABLES, ADMIN_VARIABLE, ADMIN_READ_VARIABLE)
HEAD, ANY_NODE = "head", "any"
_MAX_LABEL_LENGTH = 200


def check_label(name: str) -> str:
    """Return a key's, team's or alias's name. Raise ValueError if it is long, padded or unprintable."""
    if not (name.isprintable() and name == name.strip() and 0 < len(name) <= _MAX_LABEL_LENGTH):
        raise ValueError(f"must be 1 to {_MAX_LABEL_LENGTH} printable characters, with no space at its ends")
    return name


Label = Annotated[str, AfterValidator(check_label)]


def _read_moment(value: Any) -> str:
    """Parse a date or a time to ISO 8601 in UTC. A bare date means the end of that day."""
    text = str(value).strip()
    try:
        moment = datetime.fromisoformat(text) + timedelta(days=len(text) <= len("2030-01-31"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        raise ValueError("must be a day or a time, such as 2030-01-31 or 2030-01-31T12:00:00Z") from None


class Quota(Section):
    """What a key, or all the keys of a team together, may use."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    models: tuple[Name, ...] | None = None
    requests_per_minute: PositiveCount | None = None
    tokens_per_minute: PositiveCount | None = None
    tokens_per_month: Annotated[Integer, Field(ge=1, lt=2**63)] | None = None
    cost_per_month: Annotated[Money, Field(gt=0)] | None = None

    @property
    def has_budget(self) -> bool:
        """Whether there is a monthly limit on tokens or cost."""
        return bool(self.tokens_per_month or self.cost_per_month)


class Team(Quota):
    name: Label

    @property
    def account(self) -> str:
        """The team's account name in the usage ledger. The colon keeps it apart from any key's tenant."""
        return f"team:{self.name}"


class KeyLimits(Quota):
    name: Name | None = None  # Shown in the log and in usage reports.
    team: Label | None = None
    expires: Annotated[str, BeforeValidator(_read_moment)] | None = None  # ISO 8601, in UTC.


class ApiKey(KeyLimits):
    """A key as the service knows it. Only its digest leaves the process that read it."""

    digest: bytes
    team_quota: Team | None = None  # Filled in by `in_team`.

    @property
    def tenant(self) -> str:
        """The key's opaque account id, derived from its digest."""
        return sha256(self.digest).hexdigest()[:16]

    @property
    def label(self) -> str:
        """The key's name for logs and reports, or the start of its tenant id if it has none."""
        return self.name or self.tenant[:8]

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and datetime.fromisoformat(self.expires) <= datetime.now(UTC)

    @property
    def quotas(self) -> dict[str, Quota]:
        """The key's own quota and its team's, if any, by their account ids in the usage ledger."""
        return {self.tenant: self} | ({self.team_quota.account: self.team_quota} if self.team_quota else {})

    @property
    def is_budgeted(self) -> bool:
        """Whether the key or its team has a monthly budget."""
        return any(quota.has_budget for quota in self.quotas.values())

    @property
    def has_token_rate(self) -> bool:
        """Whether the key or its team has a limit on tokens per minute."""
        return any(quota.tokens_per_minute for quota in self.quotas.values())

    @property
    def is_limited(self) -> bool:
        """Whether the key or its team has any rate limit or budget."""
        has_request_rate = any(quota.requests_per_minute for quota in self.quotas.values())
        return has_request_rate or self.has_token_rate or self.is_budgeted

    @property
    def allowlists(self) -> list[tuple[str, ...]]:
        """The model allowlists of the key and of its team, where set. A model must be on all of them."""
        return [quota.models for quota in (self, self.team_quota) if quota and quota.models is not None]

    def in_team(self, team: Team) -> Self:
        """Return the key with its team's limits and models attached."""
        return self.model_copy(update={"team_quota": team})

    def without_rate_limits(self) -> Self:
        lifted = {"requests_per_minute": None, "tokens_per_minute": None}
        team = self.team_quota and self.team_quota.model_copy(update=lifted)
        return self.model_copy(update=lifted | {"team_quota": team})


class KeyFile(Section):
    """What a key file held when it was read."""

    keys: tuple[ApiKey, ...] = ()
    teams: tuple[Team, ...] = ()
    # The digests of the keys in the environment variables that the file names.
    variables: dict[str, bytes] = Field(default_factory=dict)


class Directory(NamedTuple):
    """The API keys and aliases in force, as they are published to every router."""

    keys: tuple[ApiKey, ...] = ()
    is_guarded: bool = False  # Whether a key is required. This stays true when the last key is revoked.
    # The aliases set by command: each one's models, with their shares.
    aliases: Mapping[str, Mapping[str, float]] = {}

    def all_aliases(self, configs: Collection[ModelConfig]) -> dict[str, Mapping[str, float]]:
        """Return each alias's weights by model id: those of the model files, overridden by `self.aliases`."""
        declared: dict[str, dict[str, float]] = {}
        for config in configs:
            for name, share in config.aliases.items():
                declared.setdefault(name, {})[config.model_id] = share
        return {**declared, **self.aliases}

    def serving_aliases(self, configs: Collection[ModelConfig]) -> dict[str, dict[str, float]]:
        """Return each alias's weights by model id, for only the models in `configs`.

        An alias with no such model is left out, as is one whose name is a served model's own id.
        """
        served = {name for config in configs for name in config.served_ids}
        present = {
            name: {model: share for model, share in shares.items() if model in served}
            for name, shares in self.all_aliases(configs).items()
        }
        return {name: shares for name, shares in present.items() if shares and name not in served}


def owner_of(key: ApiKey | None) -> str:
    """Return the owner of a key's stored files and responses: its tenant id, or "everyone" with no key."""
    return key.tenant if key else "everyone"


def _split_at_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)]


class ServiceOptions(Section):
    """What a Serve config may say as well as the command line."""

    cors_origins: Names = ()
    max_body_bytes: PositiveCount = 16_000_000
    keep_alive_s: PositiveAmount = 10
    routers: Annotated[PositiveCount, Field(le=64)] = 1
    router_nodes: Name | None = None  # HEAD, ANY_NODE, or a Ray resource of which each router takes one.
    state: Name | None = None  # A folder or an s3:// URI, for uploads, batches, responses and votes.
    max_upload_bytes: PositiveCount = 200_000_000
    log_format: Literal["text", "json"] = "text"
    strict_requests: bool = False
    on_demand_gb: PositiveAmount | None = None
    image_hosts: Names = ()

    tls_cert: Name | None = None  # The paths of PEM files, which are read again when they change.
    tls_key: Name | None = None  # By default, the key is in the certificate's file.

    allow_anonymous: bool = False  # Serve a network with no keys.
    allowed_hosts: Names = ()  # Names by which a service with no keys may be reached.
    admin_allow: Names = ()  # Keys and folders that a model file sent over HTTP may use.


class ServiceConfig(ServiceOptions):
    host: str = "127.0.0.1"
    # The name under which its models are stored. None under a Serve config, which lists them itself.
    service_name: str | None = None
    keys: tuple[ApiKey, ...] = ()  # From the environment and the flags.
    key_file: Path | None = None  # Read again whenever it changes.
    key_file_content: KeyFile = KeyFile()  # What the key file held when the service started.
    admin_digest: bytes | None = None
    admin_read_digest: bytes | None = None
    grpc_port: Annotated[PositiveCount, Field(le=65535)] | None = None
    telemetry: dict[str, str] = Field(default_factory=dict, repr=False)  # OTEL_ variables, if traces are on.

    @model_validator(mode="after")
    def _credentials_differ(self) -> Self:
        """Refuse admin keys that equal each other or an API key."""
        admins = list(filter(None, (self.admin_digest, self.admin_read_digest)))
        others = {key.digest for key in (*self.keys, *self.key_file_content.keys)}
        if len(set(admins) - others) < len(admins):
            raise SetupError(
                f"{ADMIN_VARIABLE} and {ADMIN_READ_VARIABLE} must differ from each other and from all keys."
            )
        return self

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise SetupError("--tls-key needs --tls-cert (in a Serve config, `tls_cert`).")
        return self

    def url(self, port: int) -> str:
        return url_of(self.host, port, "https" if self.tls_cert else "http")

    @property
    def has_keys(self) -> bool:
        """Whether API keys come from the environment, the flags or a key file."""
        return bool(self.keys or self.key_file)

    @property
    def has_admin_routes(self) -> bool:
        """Whether an admin key is set, which turns the admin routes on."""
        return bool(self.admin_digest or self.admin_read_digest)

    @property
    def log_folder(self) -> Path:
        """The folder of the service's logs, which stay after it has stopped."""
        return self.state_folder / "logs" / (self.service_name or "serve")

    @property
    def state_location(self) -> str:
        """The folder or s3:// URI where the service stores its data, such as keys, uploads and batches."""
        return self.state or str(self.state_folder)

    @property
    def state_folder(self) -> Path:
        """The local folder for the service's data: `state`, or the user's data folder if unset or on S3.

        It may not exist yet.
        """
        if self.state and not self.state.startswith("s3://"):
            return Path(self.state)
        return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser() / "aviary"


def anchor_state(state: str | None) -> str | None:
    """Make the path of the service's data folder absolute, since routers have other working directories.

    An s3:// URI is returned as it is, and an empty value as None.
    """
    if not state or state.startswith("s3://"):
        return state or None
    return str(Path(state).expanduser().resolve())


def read_telemetry() -> dict[str, str]:
    """Return the OTEL_ environment variables if they turn tracing on, or else an empty dict.

    Raise SetupError if they ask for anything but OTLP over HTTP.
    """
    variables = {name: value for name, value in os.environ.items() if name.startswith("OTEL_") and value}

    def setting(name: str) -> str | None:
        """Return an OTLP exporter setting, preferring the variable that is for traces alone."""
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
    """Return an API key's SHA-256, which is all that the service stores of it."""
    return sha256(key).digest()


def new_secret() -> str:
    """Generate a random API key."""
    return f"sk-{secrets.token_urlsafe(32)}"


def environment_keys(*more: str) -> tuple[ApiKey, ...]:
    """Return, as digests, the API keys in AVIARY_API_KEYS and AVIARY_API_KEY, and those in `more`."""
    texts = [key.strip() for name in _KEY_VARIABLES for key in os.environ.get(name, "").split(",")]
    return tuple(ApiKey(digest=digest_key(text.encode())) for text in dict.fromkeys([*texts, *more]) if text)


def admin_digests() -> dict[str, bytes]:
    """Return the digests of the admin keys in the environment, as ServiceConfig fields."""
    variables = {"admin_digest": ADMIN_VARIABLE, "admin_read_digest": ADMIN_READ_VARIABLE}
    texts = {setting: os.environ.get(name, "").strip() for setting, name in variables.items()}
    return {setting: digest_key(text.encode()) for setting, text in texts.items() if text}
