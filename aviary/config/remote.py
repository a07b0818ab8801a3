"""The `remote` section of a model file, for a model on another server."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from aviary.config.base import Amount, Count, PositiveAmount, PositiveCount, Section

_MAX_STREAM_WAIT_S = 300
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie|password", re.IGNORECASE)
_OWN_HEADERS = ("host", "content-length", "content-type", "transfer-encoding", "accept-encoding")
_OWN_FIELDS = ("model", "messages", "prompt", "input", "stream", "n", "max_tokens", "max_completion_tokens")
_SERVICE_SECRETS = re.compile(r"AVIARY_(API|ADMIN)_\w+")
# All that a remote model's file may have. The other keys are about running a model here.
_KEYS: dict[str, Any] = dict.fromkeys(("enabled", "aliases", "fallbacks", "price")) | {
    "engine_config": dict.fromkeys(("model_id", "remote", "model_url", "model_description", "task"))
    | {
        "scheduler": {"policy": {"max_total_tokens": None}},
        "generation": dict.fromkeys(
            ("generate_kwargs", "stopping_sequences", "default_system_message", "chat_template_kwargs")
        ),
    },
    "deployment_config": dict.fromkeys(
        ("max_ongoing_requests", "max_queued_requests", "graceful_shutdown_timeout_s")
    ),
}


def find_local_key(given: dict[str, Any], allowed: dict[str, Any] = _KEYS) -> str | None:
    """Return the dotted path of the first setting in `given` that a remote model cannot have, or None."""
    for key, value in given.items():
        if key not in allowed and value != {}:
            return key
        if allowed.get(key) and (inner := find_local_key(value, allowed[key])):
            return f"{key}.{inner}"
    return None


def _check_url(url: str) -> str:
    """Return an http(s) base URL without its last slash. Refuse a password, a query or an API route."""
    parts = urlsplit(url := url.strip().rstrip("/"))
    if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[^!-~]|\\", url):
        raise ValueError("must be a base URL, such as https://api.example.com/v1")
    if "@" in parts.netloc or re.search("[?#]", url):
        raise ValueError("cannot have a password or a query, since URLs are shown; use api_key_env for a key")
    if parts.port == 0:  # Reading it refuses a port that is no number.
        raise ValueError("cannot have the port 0")
    if route := re.search("/(chat/completions|completions|embeddings|v1/messages)$", url):
        raise ValueError(f"must be the base URL; remove {route[0]} from its end")
    return url


def _check_variable(name: str) -> str:
    """Refuse what is not an environment variable's name, or names this service's own keys."""
    if not re.fullmatch("[A-Z_][A-Z0-9_]{0,127}", name):
        raise ValueError("must be an environment variable's name, such as OPENAI_API_KEY, and not the key")
    if _SERVICE_SECRETS.fullmatch(name):
        raise ValueError("holds this service's own keys, which are never sent on; use another variable")
    return name


def _check_headers(headers: dict[str, str]) -> dict[str, str]:
    """Lower-case the names of extra headers. Refuse malformed, secret and reserved ones."""
    for name, value in headers.items():
        if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
            raise ValueError("each name must be letters, digits and hyphens, and each value printable ASCII")
        if _SECRET_HEADER.search(name):
            raise ValueError(f"{name} looks like a secret, and model files are kept; use api_key_env")
        if name.lower() in _OWN_HEADERS:
            raise ValueError(f"{name} is set by Aviary; remove it")
    return {name.lower(): value for name, value in headers.items()}


def _check_extra_body(fields: dict[str, Any]) -> dict[str, Any]:
    """Refuse extra body fields that each request sets itself."""
    if taken := [name for name in _OWN_FIELDS if name in fields]:
        raise ValueError(f"{taken[0]} is set by each request; remove it")
    return fields


class Remote(Section):
    url: Annotated[str, AfterValidator(_check_url)]
    model: Annotated[str, Field(min_length=1, max_length=1024)] | None = None  # By default, the model's id.
    api_key_env: Annotated[str, AfterValidator(_check_variable)] | None = None
    protocol: Literal["openai", "anthropic"] = "openai"
    timeout_s: PositiveAmount = 600
    stream_timeout_s: PositiveAmount | None = None
    retries: Annotated[Count, Field(le=10)] = 0
    # How many may come in a row. One bad request must not put the upstream into cooldown.
    allowed_failures: Count = 2
    rest_s: Amount = 5
    requests_per_minute: PositiveCount | None = None
    tokens_per_minute: PositiveCount | None = None
    drop_params: bool = False
    headers: Annotated[dict[str, str], AfterValidator(_check_headers)] = Field(default_factory=dict)
    extra_body: Annotated[dict[str, Any], AfterValidator(_check_extra_body)] = Field(default_factory=dict)

    def longest_wait_s(self, *, is_stream: bool) -> float:
        """Return how long the upstream may take for a whole answer, or for each piece of a stream."""
        if not is_stream:
            return self.timeout_s
        return self.stream_timeout_s or min(self.timeout_s, _MAX_STREAM_WAIT_S)
